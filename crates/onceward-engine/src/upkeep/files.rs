//! The catalog's list of archive files, with what each holds that is of no more use.

use std::collections::{BTreeMap, BTreeSet};

use onceward_core::Result;

use crate::archive::Appended;
use crate::catalog::Update;
use crate::format::frame::FileNumber;
use crate::format::meta::{FileInfo, Waste};

#[derive(Default)]
pub(crate) struct Files {
    pub(crate) infos: BTreeMap<FileNumber, FileInfo>,
    /// Those that differ from the catalog's.
    changed: BTreeSet<FileNumber>,
}

impl Files {
    pub(super) fn add_appended(&mut self, appended: &Appended) {
        for (&number, new) in &appended.files {
            let info = self.infos.entry(number).or_default();
            let waste = Waste { bytes: info.waste.bytes + new.waste.bytes, ..info.waste };
            *info = FileInfo { waste, ..*new };
            self.changed.insert(number);
        }
    }

    pub(super) fn add_waste(&mut self, number: FileNumber, more: Waste) {
        if let Some(FileInfo { waste, .. }) = self.infos.get_mut(&number) {
            waste.bytes += more.bytes;
            waste.has_erased |= more.has_erased;
            waste.has_earlier_states |= more.has_earlier_states;
            self.changed.insert(number);
        }
    }

    pub(super) fn remove(&mut self, number: FileNumber) {
        self.infos.remove(&number);
        self.changed.insert(number);
    }

    pub(super) fn save(&mut self, update: &mut Update<'_>) -> Result<()> {
        let mut changed = std::mem::take(&mut self.changed).into_iter();
        changed.try_for_each(|number| update.set_file(number, self.infos.get(&number)))
    }

    pub(super) fn waste_bytes(&self) -> u64 {
        self.infos.values().map(|info| info.waste.bytes).sum()
    }

    pub(super) fn those(
        &self,
        wanted: impl Fn(&FileInfo) -> bool,
    ) -> impl Iterator<Item = FileNumber> {
        self.infos.iter().filter(move |(_, info)| wanted(info)).map(|(&number, _)| number)
    }
}
