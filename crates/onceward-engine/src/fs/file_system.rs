//! What kind of file system a directory is on.

use std::path::Path;

use onceward_core::{Error, ErrorKind, Result};

/// What a store can count on in a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileSystem {
    /// A sync reaches a disk, and the directory's lock excludes every other opener.
    Disk,
    /// A sync does nothing, and the files are gone when the machine restarts.
    Memory,
    /// Other hosts can reach the files, and do not see this host's lock. It holds the system's name.
    Network(String),
}

/// The FUSE file systems that serve only this host. Any other may be a network's.
const LOCAL_FUSE: [&str; 2] = ["fuseblk", "fuse.fuse-overlayfs"];

impl FileSystem {
    /// Judges the type that Linux's `statfs` reports. All FUSE file systems share one, so
    /// `mounted_as` must give the type that the table of mounts has.
    ///
    /// Ceph and the cluster file systems count as disks, because they pass a directory's lock on.
    pub fn on_linux(magic: u32, mounted_as: impl FnOnce() -> Option<String>) -> Self {
        Self::Network(match magic {
            // tmpfs and ramfs.
            0x0102_1994 | 0x8584_58f6 => return Self::Memory,
            0x6969 => "NFS".into(),
            0x517b | 0xff53_4d42 | 0xfe53_4d42 => "SMB".into(),
            0x5346_414f | 0x6b41_4653 => "AFS".into(),
            0x7375_7245 => "Coda".into(),
            0x0bd0_0bd0 => "Lustre".into(),
            0x0102_1997 => "9p".into(),
            0x786f_4256 | 0xbacb_acbc => "a virtual machine's shared folder".into(),
            0x6573_5546 => match mounted_as() {
                Some(name) if LOCAL_FUSE.contains(&name.as_str()) => return Self::Disk,
                name => name.unwrap_or_else(|| "FUSE".into()),
            },
            _ => return Self::Disk,
        })
    }

    /// Refuses to open a store that another host could open at the same time.
    pub fn check_exclusive(&self, directory: &Path) -> Result<()> {
        let Self::Network(name) = self else { return Ok(()) };
        let message = format!(
            "{directory:?} is on {name}, where the store's lock does not keep a second host out. \
             Use a local disk, PostgreSQL or Redis. If no other host can ever open the directory, \
             set Store::builder().allow_network_file_system()"
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

/// Asks the operating system. What it does not tell counts as a disk.
#[cfg(target_os = "linux")]
pub(super) fn of(directory: &Path) -> FileSystem {
    let mounted_as = || {
        let device = rustix::fs::stat(directory).ok()?.st_dev as rustix::fs::Dev;
        let device = format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device));
        // Lines read "<id> <parent> <major>:<minor> <more> - <type> <more>".
        let mounts = std::fs::read("/proc/self/mountinfo").ok()?;
        let mounts = String::from_utf8_lossy(&mounts);
        let mount = mounts.lines().find(|line| line.split(' ').nth(2) == Some(&device))?;
        mount.split_once(" - ")?.1.split(' ').next().map(String::from)
    };
    rustix::fs::statfs(directory)
        .map_or(FileSystem::Disk, |found| FileSystem::on_linux(found.f_type as u32, mounted_as))
}

#[cfg(target_vendor = "apple")]
pub(super) fn of(directory: &Path) -> FileSystem {
    const MNT_LOCAL: u32 = 0x1000;
    let Ok(found) = rustix::fs::statfs(directory) else { return FileSystem::Disk };
    let name = found.f_fstypename.iter().take_while(|&&byte| byte != 0);
    match name.map(|&byte| char::from(byte as u8)).collect::<String>() {
        name if name == "tmpfs" => FileSystem::Memory,
        name if found.f_flags & MNT_LOCAL == 0 => FileSystem::Network(name),
        _ => FileSystem::Disk,
    }
}

#[cfg(all(unix, not(any(target_os = "linux", target_vendor = "apple"))))]
pub(super) fn of(_: &Path) -> FileSystem {
    FileSystem::Disk
}
