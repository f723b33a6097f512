//! The commands.

mod bench;
mod compact;
mod look;
mod mend;
mod transfer;
mod whole;

use clap::CommandFactory;

use crate::args::{Args, Command};
use crate::failure::Result;
use crate::target::directory;
use crate::terminal::Terminal;

pub(crate) fn run(command: Command, terminal: &Terminal) -> Result<()> {
    match command {
        Command::Stats(location) => look::stats(&location, terminal),
        Command::Get { key, show_result } => look::get(&key, show_result, terminal),
        Command::List(list) => look::list(list, terminal),
        Command::Resolve(resolve) => mend::resolve(resolve, terminal),
        Command::Purge { location, tenant } => mend::purge(&location, tenant, terminal),
        Command::Sweep(location) => mend::sweep(&location, terminal),
        Command::Verify { dir } => whole::verify(directory(dir)?, terminal),
        Command::Backup { dir, dest } => {
            whole::backup(directory(dir)?, &directory(dest)?, terminal)
        }
        Command::Salvage { dir, dest } => {
            whole::salvage(&directory(dir)?, &directory(dest)?, terminal)
        }
        Command::Compact { dir } => compact::compact(&directory(dir)?, terminal),
        Command::Export { location, file, selection } => {
            transfer::export(&location, file, selection, terminal)
        }
        Command::Import { location, file } => transfer::import(&location, file, terminal),
        Command::Bench { dir, seconds } => bench::bench(&directory(dir)?, seconds, terminal),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Args::command(), "onceward", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
    }
}
