//! Reading the ring back, and telling a torn tail from damage.
//!
//! | after the last group of the chain, the ring holds | verdict |
//! |---|---|
//! | nothing, or groups of an earlier lap or opening | the end |
//! | later groups, none written after the gap was synced | a torn tail, never acknowledged: the end |
//! | a later group, written after the gap was synced | damage |

use std::borrow::Cow;
use std::collections::BTreeMap;

use onceward_core::Result;

use crate::base::fault::damaged;
use crate::format::entry::{self, Entry};
use crate::format::group::{self, GROUP_HEADER_BYTES, GroupHeader, Position, Ring};
use crate::format::header::HEADERS_BYTES;
use crate::fs::{NamedFile, SECTOR_BYTES};

/// The ring's bytes.
pub(crate) struct RingImage<'a> {
    file: &'a NamedFile,
    ring: Ring,
    bytes: Vec<u8>,
}

impl<'a> RingImage<'a> {
    pub(crate) fn read(file: &'a NamedFile, ring: Ring) -> Result<Self> {
        if file.size()?.saturating_sub(HEADERS_BYTES) < ring.capacity {
            return Err(damaged(file.path(), "it was truncated"));
        }
        Ok(Self { file, ring, bytes: file.read(HEADERS_BYTES, ring.capacity)? })
    }

    /// With zeros for each sector that is missing or unreadable.
    pub(crate) fn read_what_is_left(file: &'a NamedFile, ring: Ring) -> Self {
        Self { file, ring, bytes: file.read_what_is_left(HEADERS_BYTES, ring.capacity) }
    }

    /// The entries after `cut`, in order.
    pub(crate) fn replay(&self, cut: Position) -> Result<Vec<Entry>> {
        let (mut end, mut replayed) = (cut, Vec::new());
        let groups = self.groups_after(cut);
        for header in &groups {
            if header.follows == end {
                replayed.extend(self.entries_of(header)?);
                end = header.end;
            }
        }
        if groups.iter().any(|header| header.synced > end) {
            return Err(damaged(
                self.file.path(),
                format!("synced writes at position {} are unreadable", end.0),
            ));
        }
        Ok(replayed)
    }

    /// The entries of every intact group after `cut`, and the bytes missing between them.
    pub(crate) fn salvage(&self, cut: Option<Position>) -> (Vec<Entry>, u64) {
        let (mut end, mut salvaged, mut missing_bytes) = (cut, Vec::new(), 0);
        for header in self.groups_after(cut.unwrap_or_default()) {
            if let Ok(entries) = self.entries_of(&header) {
                missing_bytes += end.map_or(0, |end| header.follows.0.saturating_sub(end.0));
                salvaged.extend(entries);
                end = Some(header.end);
            }
        }
        (salvaged, missing_bytes)
    }

    /// A group starts on a sector boundary, or right behind another.
    fn groups_after(&self, cut: Position) -> Vec<GroupHeader> {
        let mut found = BTreeMap::new();
        for mut offset in (0..self.ring.capacity).step_by(SECTOR_BYTES as usize).chain([cut.0]) {
            while let Some(header) = self.group_at(offset, cut) {
                if found.insert(header.start, header).is_some() {
                    break;
                }
                offset = header.end.0;
            }
        }
        found.into_values().collect()
    }

    fn group_at(&self, offset: u64, cut: Position) -> Option<GroupHeader> {
        let offset = offset.checked_rem(self.ring.capacity)?;
        let header = GroupHeader::peek(&self.slice(offset, GROUP_HEADER_BYTES as u64)?)?;
        if header.start < cut || header.start.0 % self.ring.capacity != offset {
            return None;
        }
        group::is_intact(self.ring.salt, &self.bytes_of(&header)?).then_some(header)
    }

    fn entries_of(&self, header: &GroupHeader) -> Result<Vec<Entry>> {
        let bytes = self.bytes_of(header).unwrap_or_default();
        entry::decode_all(bytes.get(GROUP_HEADER_BYTES..).unwrap_or_default())
            .map_err(|error| damaged(self.file.path(), error))
    }

    fn bytes_of(&self, header: &GroupHeader) -> Option<Cow<'_, [u8]>> {
        self.slice(header.start.0 % self.ring.capacity, header.end.0.checked_sub(header.start.0)?)
    }

    fn slice(&self, offset: u64, length: u64) -> Option<Cow<'_, [u8]>> {
        let (front, back) = self.bytes.split_at(offset as usize);
        let length = usize::try_from(length).ok()?;
        Some(match back.get(..length) {
            Some(unwrapped) => unwrapped.into(),
            None => [back, front.get(..length - back.len())?].concat().into(),
        })
    }
}
