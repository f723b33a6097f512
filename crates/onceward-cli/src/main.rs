//! `onceward`, the operator's tool.

mod args;
mod commands;
mod describe;
mod failure;
mod filter;
mod json_lines;
mod line;
mod target;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    onceward_engine::hush_redb_panics();
    let args = args::Args::parse();
    let terminal = terminal::Terminal { json: args.json, confirmed: args.yes };
    match commands::run(args.command, &terminal) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => failure.report(),
    }
}
