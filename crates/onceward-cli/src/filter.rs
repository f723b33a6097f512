//! Choosing keys, for `list` and `resolve`.

use std::time::{Duration, SystemTime};

use onceward::Record;
use onceward::internal::Snapshot;
use onceward_core::StoredFingerprint;

use crate::failure::{Exit, Result};
use crate::line::{Form, Status};
use crate::target::Target;

#[derive(Clone, Default, PartialEq, clap::Args)]
#[group(id = "filter", multiple = true)]
pub(crate) struct Filter {
    /// Only this tenant's keys
    #[arg(long = "tenant", value_name = "TENANT")]
    only_tenant: Option<String>,
    /// Only keys with this status
    #[arg(long, ignore_case = true)]
    pub(crate) status: Option<Status>,
    /// Only keys in doubt and keys in progress
    #[arg(long)]
    pub(crate) unfinished: bool,
    /// Only keys in doubt that reconcilers have given up
    #[arg(long)]
    given_up: bool,
    /// Only keys that have had their status this long, such as 90s, 10m or 2h
    #[arg(long, value_parser = duration, value_name = "TIME")]
    older_than: Option<Duration>,
    /// Only keys whose label starts with this, such as "POST /v1/charges"
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// Only keys whose result has this form
    #[arg(long = "form", ignore_case = true, value_name = "FORM")]
    only_form: Option<Form>,
}

impl Filter {
    pub(crate) fn abandoned() -> Self {
        Self { status: Some(Status::Abandoned), ..Self::default() }
    }

    /// The keys that match, a page at a time.
    pub(crate) fn pages(&self, target: &Target) -> impl Iterator<Item = Result<Vec<Snapshot>>> {
        let unfinished = self.unfinished
            || self.given_up
            || matches!(self.status, Some(Status::InProgress | Status::Abandoned));
        let pages = target.pages(self.only_tenant.clone(), unfinished.then_some(Duration::ZERO));
        pages.map(|page| {
            let mut page = page?;
            let hides_its_label = |found: &&Snapshot| {
                found.0.fingerprint == StoredFingerprint::Encrypted && found.2.is_none()
            };
            if let Some(hidden) = self.label.as_ref().and(page.iter().find(hides_its_label)) {
                let message =
                    format!("the label of {:?} is encrypted: pass --key-file", hidden.0.id);
                return Err(Exit::Usage.because(message));
            }
            page.retain(|found| self.matches(found));
            Ok(page)
        })
    }

    fn matches(&self, found: &Snapshot) -> bool {
        let has_label =
            |start: &String| found.outline().label().is_some_and(|it| it.starts_with(start));
        // A forgotten key is new, so it is listed only on request.
        self.status.map_or(Status::of(found) != Status::Forgotten, |it| it == Status::of(found))
            && (!self.given_up || found.outline().is_given_up())
            && self.only_form.is_none_or(|wanted| Some(wanted) == Form::of(found))
            && self.label.as_ref().is_none_or(has_label)
            && self.older_than.is_none_or(|least| status_age(found) >= least)
    }
}

/// How long the key has had its status.
pub(crate) fn status_age(found: &Snapshot) -> Duration {
    let since = Record::from(found.clone()).status_since();
    SystemTime::from(found.1).duration_since(since).unwrap_or_default()
}

pub(crate) fn duration(text: &str) -> Result<Duration, jiff::Error> {
    let days = jiff::SpanRelativeTo::days_are_24_hours();
    text.parse::<jiff::Span>()?.to_duration(days)?.try_into()
}
