//! The commands.

mod bench;
mod compact;
mod export;
mod import;
mod look;
mod mend;
mod resolve;
mod stats;
mod whole;

use clap::CommandFactory;

use crate::args::{Args, Command};
use crate::failure::Result;
use crate::location::Location;
use crate::target::directory;
use crate::terminal::Terminal;

pub(crate) fn run(command: Command, terminal: &Terminal) -> Result<()> {
    match command {
        Command::Stats { location, by_tenant, encryption_keys } => {
            stats::stats(&location, by_tenant, encryption_keys, terminal)
        }
        Command::Get { key, show_result } => look::get(&key, show_result, terminal),
        Command::List(list) => look::list(list, terminal),
        Command::Resolve(resolve) => resolve::resolve(*resolve, terminal),
        Command::Forget(key) => mend::forget(&key, terminal),
        Command::Erase(key) => mend::erase(&key, terminal),
        Command::Purge { location, tenant } => mend::purge(&location, tenant, terminal),
        Command::Sweep(location) => mend::sweep(&location, terminal),
        Command::Verify { dir } => whole::verify(directory(dir)?, terminal),
        Command::Backup { dir, dest } => {
            whole::backup(directory(dir)?, &directory(dest)?, terminal)
        }
        Command::Salvage { dir, dest } => {
            whole::salvage(&directory(dir)?, &directory(dest)?, terminal)
        }
        Command::Compact { dir, allow_network_file_system } => compact::compact(
            &Location { allow_network_file_system, ..directory(dir)?.into() },
            terminal,
        ),
        Command::Export { location, file, selection } => {
            export::export(&location, file, selection, terminal)
        }
        Command::Import(import) => import::import(import, terminal),
        Command::Bench { dir, seconds } => bench::bench(&directory(dir)?, seconds, terminal),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "onceward", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
    }
}
