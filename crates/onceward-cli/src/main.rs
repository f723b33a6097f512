//! `onceward`, the operator's tool.

mod args;
mod commands;
mod describe;
mod failure;
mod filter;
mod json_lines;
mod line;
mod location;
mod result_form;
mod target;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

use crate::failure::Exit;

fn main() -> ExitCode {
    onceward_engine::hush_redb_panics();
    let args = args::Args::parse();
    let terminal = terminal::Terminal { json: args.json, confirmed: args.yes };
    let Err(failure) = commands::run(args.command, &terminal) else { return ExitCode::SUCCESS };
    if failure.exit() != Exit::ReaderLeft {
        terminal::note(&format!("onceward: {}", failure.message()));
    }
    ExitCode::from(failure.exit() as u8)
}
