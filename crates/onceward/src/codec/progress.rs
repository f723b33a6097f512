//! A recovery point as it is stored: the caller's own bytes, or those and the named steps.
//! docs/format.md spells it out.

use onceward_core::{Span, codec};
use serde::{Deserialize, Serialize};

/// It starts a recovery point that has steps. A caller's own bytes that start with it are wrapped.
const MAGIC: &[u8] = b"\0onceward steps\0";
/// It follows the magic. Format 2 had a number there, and none starts with this byte.
const FORMAT_3: u8 = 0xff;

/// A place in [`History::steps`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StepIndex(pub(crate) usize);

/// One step. A name that is tried again after other steps has one of these for each time.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) name: String,
    /// The step whose work called it.
    pub(crate) parent: Option<StepIndex>,
    /// How long after its attempt's first step it was called.
    pub(crate) called_after: Span,
    /// How often it had failed in a row before this try.
    pub(crate) retries: u32,
    /// Whether an earlier try may have had an effect.
    pub(crate) follows_doubt: bool,
    /// Whether the handler answered its error by calling another step at once.
    pub(crate) has_fallback: bool,
    /// `None` while it runs, and after it was cut off.
    pub(crate) ending: Option<Ending>,
}

/// What a step's work returned. The first two hold JSON, unless that could not be stored, and the
/// others an error's text.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Ending {
    Value(Option<String>),
    Refused(Option<String>),
    NothingHappened(String),
    Unknown(String),
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Event {
    Began(StepIndex),
    Ended(StepIndex),
}

/// The steps of all attempts so far.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub(crate) steps: Vec<Step>,
    /// In the order in which the handler saw them.
    pub(crate) events: Vec<Event>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Progress<'a> {
    /// What `save_progress` was last given.
    pub(crate) own: Option<&'a [u8]>,
    pub(crate) history: History,
}

impl Ending {
    /// Whether the step must not run again.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self, Self::Value(_) | Self::Refused(_))
    }

    pub(crate) fn text_bytes(&self) -> usize {
        match self {
            Self::Value(json) | Self::Refused(json) => json.as_ref().map_or(0, String::len),
            Self::NothingHappened(text) | Self::Unknown(text) => text.len(),
        }
    }

    pub(crate) fn without_text(&self) -> Self {
        match self {
            Self::Value(_) => Self::Value(None),
            Self::Refused(_) => Self::Refused(None),
            Self::NothingHappened(_) => Self::NothingHappened(String::new()),
            Self::Unknown(_) => Self::Unknown(String::new()),
        }
    }
}

impl Step {
    /// For a step that has begun: whether nobody knows if it had its effect.
    pub(crate) fn is_open(&self) -> bool {
        match self.ending {
            None | Some(Ending::Unknown(_)) => true,
            Some(Ending::NothingHappened(_)) => self.follows_doubt,
            Some(Ending::Value(_) | Ending::Refused(_)) => false,
        }
    }
}

impl Event {
    pub(crate) fn step(self) -> StepIndex {
        let (Self::Began(index) | Self::Ended(index)) = self;
        index
    }
}

impl History {
    /// Above what a step and its events take, beside its name and its text.
    pub(crate) const STEP_BYTES_MAX: usize = 64;

    /// Above its encoded length.
    pub(crate) fn bytes_bound(&self) -> usize {
        let bytes = |step: &Step| {
            Self::STEP_BYTES_MAX
                + step.name.len()
                + step.ending.as_ref().map_or(0, Ending::text_bytes)
        };
        Self::STEP_BYTES_MAX + self.steps.iter().map(bytes).sum::<usize>()
    }

    /// The last try of each step that has begun, in the order of their first.
    pub(crate) fn last_tries(&self) -> Vec<&Step> {
        let (mut places, mut tries) = (std::collections::HashMap::new(), Vec::new());
        for event in &self.events {
            let Event::Began(StepIndex(index)) = *event else { continue };
            let step = &self.steps[index];
            match *places.entry(&step.name).or_insert(tries.len()) {
                place if place == tries.len() => tries.push(step),
                place => tries[place] = step,
            }
        }
        tries
    }

    /// The same steps without their values and errors. None that has ended runs again for that.
    pub(crate) fn without_text(mut self) -> Self {
        for step in &mut self.steps {
            step.ending = step.ending.as_ref().map(Ending::without_text);
        }
        self
    }

    /// They led to no effect, so the next attempt may start again at the first try.
    pub(crate) fn drop_last_retries_that_did_nothing(&mut self) {
        let did_nothing = |step: &Step| matches!(step.ending, Some(Ending::NothingHappened(_)));
        while let [.., earlier, last] = &self.steps[..] {
            let index = StepIndex(self.steps.len() - 1);
            let mut later = self.events.iter().skip_while(|&&it| it != Event::Began(index));
            let is_last =
                later.all(|it| it.step() == index || self.steps[it.step().0].parent != last.parent);
            let is_retry = (&earlier.name, earlier.parent) == (&last.name, last.parent);
            let has_inner_steps = self.steps.iter().any(|step| step.parent == Some(index));
            if !(is_last && is_retry && did_nothing(earlier) && did_nothing(last))
                || last.is_open()
                || has_inner_steps
            {
                return;
            }
            self.steps.pop();
            self.events.retain(|event| event.step() != index);
            self.steps[index.0 - 1].has_fallback = false;
        }
    }

    fn is_consistent(&self) -> bool {
        let parents = self.steps.iter().filter_map(|step| step.parent);
        parents.chain(self.events.iter().map(|it| it.step())).all(|it| it.0 < self.steps.len())
    }

    /// Format 2 listed each step's name and value. A step without a value had failed or was cut
    /// off, and the handler may have gone past it.
    fn of_format_2(listed: Vec<(String, Option<String>)>) -> Self {
        // It did not say when a step was called, so the replay allows for a slow handler.
        let called_after = Span::from(std::time::Duration::from_secs(5));
        let events =
            (0..listed.len()).map(StepIndex).map(|it| [Event::Began(it), Event::Ended(it)]);
        let step = |(name, json): (String, Option<String>)| {
            let ending = match json {
                Some(json) => Ending::Value(Some(json)),
                None => Ending::Unknown("the step failed in an earlier attempt".into()),
            };
            Step { name, ending: Some(ending), called_after, ..Step::default() }
        };
        Self { events: events.flatten().collect(), steps: listed.into_iter().map(step).collect() }
    }
}

impl<'a> Progress<'a> {
    pub(crate) fn decode(stored: Option<&'a [u8]>) -> Self {
        let wrapped = match stored.and_then(|stored| stored.strip_prefix(MAGIC)) {
            Some([FORMAT_3, rest @ ..]) => {
                codec::decode(rest).ok().filter(|it: &Self| it.history.is_consistent())
            }
            Some(rest) => (codec::decode(rest).ok())
                .map(|(listed, own)| Self { own, history: History::of_format_2(listed) }),
            None => None,
        };
        wrapped.unwrap_or(Self { own: stored, history: History::default() })
    }

    pub(crate) fn encode(own: Option<&[u8]>, history: &History) -> Vec<u8> {
        match own {
            Some(own) if history.steps.is_empty() && !own.starts_with(MAGIC) => own.into(),
            _ => [MAGIC, &[FORMAT_3], &codec::encode(&(own, history))].concat(),
        }
    }
}
