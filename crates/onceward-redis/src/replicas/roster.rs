//! Which replicas a primary has, in the eyes of those who would promote one.

use std::ops::RangeInclusive;

use super::stream::{Offset, Stream};
use crate::address::Endpoint;
use crate::connection::Slot;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slots(Vec<RangeInclusive<u16>>);

impl Slots {
    pub(crate) fn all() -> Self {
        Self(vec![0..=u16::MAX])
    }

    pub(crate) fn contains(&self, Slot(slot): Slot) -> bool {
        self.0.iter().any(|range| range.contains(&slot))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Roster {
    /// How many are not marked down. Behind a NAT, the primary may know them by other addresses.
    pub(crate) up: usize,
    pub(crate) down: Vec<Endpoint>,
    /// What the primary serves.
    pub(crate) slots: Slots,
    /// Whether any server is known, up or down, that is a replica or may come back as one.
    pub(crate) has_spares: bool,
}

/// The result of asking for a roster.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) enum Census {
    Taken(Roster),
    FailingOver,
    /// No Sentinel answered.
    Unanswered(String),
    /// Nobody marks replicas down, or the user has chosen not to wait for them.
    #[default]
    NotNeeded,
}

impl Roster {
    /// Reads a primary's own reply to `CLUSTER NODES`. The flag `fail` needs a majority of the
    /// primaries, whereas one that is cut off gives `fail?` to all the others.
    pub(crate) fn of_cluster(listing: &str) -> Option<Self> {
        let nodes: Vec<_> = listing.lines().filter_map(ClusterNode::of).collect();
        let primary = nodes.iter().find(|node| node.is("myself"))?;
        let replicas = nodes.iter().filter(|node| node.primary == primary.id);
        let (down, up): (Vec<_>, Vec<_>) = replicas.partition(|node| node.is("fail"));
        Some(Self {
            up: up.len(),
            down: down.into_iter().filter_map(ClusterNode::endpoint).collect(),
            slots: primary.slots.clone(),
            has_spares: nodes.iter().any(|node| node.slots.0.is_empty()),
        })
    }
}

impl Census {
    /// How far each replica is that must have a write, or why a write cannot be acknowledged.
    pub(crate) fn awaited(&self, stream: &Stream) -> Result<Vec<Offset>, String> {
        let Roster { up, down, .. } = match self {
            Self::Taken(roster) => roster,
            Self::FailingOver => return Err("a failover is under way".into()),
            Self::Unanswered(why) => return Err(format!("no Sentinel names its replicas: {why}")),
            Self::NotNeeded => return Ok(Vec::new()),
        };
        let awaited = stream.followers.iter().filter(|it| !down.contains(&it.endpoint));
        let awaited: Vec<_> = awaited.map(|follower| follower.has).collect();
        if awaited.len() < *up {
            return Err(format!(
                "it has {} of {up} replicas that are not marked down",
                awaited.len()
            ));
        }
        Ok(awaited)
    }
}

struct ClusterNode<'a> {
    id: &'a str,
    address: &'a str,
    flags: &'a str,
    primary: &'a str,
    slots: Slots,
}

impl<'a> ClusterNode<'a> {
    fn of(line: &'a str) -> Option<Self> {
        let words: Vec<_> = line.split(' ').collect();
        let [id, address, flags, primary, _, _, _, _, ref slots @ ..] = words[..] else {
            return None;
        };
        // A slot that is on its way is in brackets, and is left out.
        let range = |text: &&str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        let slots = Slots(slots.iter().filter_map(range).collect());
        Some(Self { id, address, flags, primary, slots })
    }

    fn is(&self, flag: &str) -> bool {
        self.flags.split(',').any(|it| it == flag)
    }

    fn endpoint(&self) -> Option<Endpoint> {
        let (host, port) = self.address.split('@').next()?.rsplit_once(':')?;
        Some(Endpoint { host: host.into(), port: port.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use redis::InfoDict;

    use super::*;

    const NODES: &str = "\
a 10.0.0.1:1@11 myself,master - 0 0 1 connected 0-99 200 [200->-e]
b 10.0.0.2:2@12 slave,fail? a 0 0 1 disconnected
c 10.0.0.3:3@13,name slave,fail a 0 0 1 disconnected
d 10.0.0.4:4@14 slave e 0 0 2 connected
e 10.0.0.5:5@15 master - 0 0 2 connected 100-199 201-16383
";

    fn awaited(followers: &[(u16, &str)]) -> Result<Vec<Offset>, String> {
        let mut info = "role:master\nmaster_replid:x\nmaster_repl_offset:9\n".to_owned();
        for (index, (n, state)) in followers.iter().enumerate() {
            info += &format!("slave{index}:ip=10.0.0.{n},port={n},state={state},offset={n}\n");
        }
        let census = Census::Taken(Roster::of_cluster(NODES).unwrap());
        census.awaited(&Stream::of(&InfoDict::new(&info)).unwrap())
    }

    #[test]
    fn a_replica_that_is_only_suspected_is_awaited_and_one_that_is_down_cannot_stand_in_for_it() {
        assert_eq!(awaited(&[(2, "online"), (3, "online")]), Ok(vec![Offset(2)]));
        assert!(awaited(&[(3, "online")]).is_err());
        assert!(awaited(&[(2, "wait_bgsave")]).is_err());
    }

    #[test]
    fn a_primary_that_has_failed_and_lost_its_slots_may_come_back_as_a_replica() {
        let alone = "a :1@11 myself,master - 0 0 1 connected 0-16383\n";
        let failed = format!("{alone}b :2@12 master,fail - 0 0 0 disconnected\n");
        let has_spares = |listing| Roster::of_cluster(listing).unwrap().has_spares;
        assert_eq!([alone, &failed].map(has_spares), [false, true]);
        assert_eq!(Roster::of_cluster(NODES).unwrap().slots, Slots(vec![0..=99, 200..=200]));
    }
}
