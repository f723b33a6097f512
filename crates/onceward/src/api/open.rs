//! Opening a directory together with its socket.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use onceward_core::Result;
use onceward_engine::fs::OsDirectory;

use crate::api::builder::Builder;
use crate::api::store::Store;
use crate::processes::listener::{Listener, Service, ServiceSlot};
use crate::processes::member::Member;

fn service_of(store: &Store) -> Box<dyn Service> {
    Box::new(Arc::downgrade(&store.0))
}

/// Joins the processes that have the store open, or opens it as the first of them.
pub(super) fn join(builder: &Builder, directory: OsDirectory) -> Result<Store> {
    builder.settings()?;
    let service = ServiceSlot::default();
    let config = builder.engine_config()?;
    let member = Member::join(directory, config, builder.largest_write(), service.clone())?;
    let (engine, process) = (member.hosted(), member.process());
    let store = builder.store_on(Arc::new(member), engine, process)?;
    service.get_or_init(|| service_of(&store));
    Ok(store)
}

/// Serves the tool, and no guests.
pub(super) fn listen_for_the_tool(store: &Store, directory: &Path) -> Result<()> {
    let listener = Listener::start(directory, Arc::new(OnceLock::from(service_of(store))), None)?;
    *store.0.admin_socket.lock() = Some(Box::new(listener));
    Ok(())
}
