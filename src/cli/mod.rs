//! Arguments in, exit status out.

mod about;
mod agent;
mod apply;
mod args;
mod bundle;
mod certs;
mod cluster;
mod diff;
mod plan;
mod preview;
mod recovery;
mod request;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use self::args::shared::Form;
use self::args::{Certs, Cli, Command, upgrade};
use crate::error::{Context, Result};
use crate::{report, yaml};

/// Runs one command line, whose first word is the program's name, and gives its exit status.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> ExitCode {
    let cli = match definition().try_get_matches_from(arguments).and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            // clap's own status for bad usage is 2, which here means a refusal.
            return ExitCode::from(u8::from(usage.use_stderr()));
        }
    };
    match start(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            report::error(&error);
            ExitCode::from(error.kind as u8)
        }
    }
}

fn definition() -> clap::Command {
    Cli::command().args(args::ignored_flags())
}

fn start(cli: Cli) -> Result<()> {
    report::set_verbosity(cli.global.verbosity);
    if let Some(root) = &cli.global.rootfs {
        let entered = std::os::unix::fs::chroot(root).and_then(|()| std::env::set_current_dir("/"));
        entered
            .context(format!("cannot enter {}", root.display()))
            .map_err(|error| error.hint("--rootfs needs root and a folder"))?;
    }
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let outcome = runtime.block_on(dispatch(cli.command));
    // A name look-up that hangs must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Upgrade(command) => match *command {
            upgrade::Command::Plan(args) => plan::run(args).await,
            upgrade::Command::Diff(args) => diff::run(args).await,
            upgrade::Command::Apply(args) => apply::run(request::for_apply(args)?).await,
            upgrade::Command::Node(args) => apply::run(request::for_node(args)?).await,
            upgrade::Command::Cluster(args) => cluster::run(args).await,
            upgrade::Command::Status(output) => recovery::status(output.form),
            upgrade::Command::Rollback(args) => recovery::rollback(args).await,
        },
        Command::Certs(Certs::CheckExpiration { output }) => certs::check_expiration(output.form).await,
        Command::Certs(Certs::Renew { names }) => certs::renew(&names).await,
        Command::Capture(args) => diff::capture(args).await,
        Command::Bundle(args) => bundle::run(args).await,
        Command::Version { output } => about::version(output),
        Command::Completion { shell } => about::completion(shell),
        Command::Agent { role } => agent::run(role).await,
        Command::Man { folder } => about::man_pages(&folder),
    }
}

/// Prints a result for programs, or else the text for people.
fn print(form: Form, document: &serde_json::Value, text: impl FnOnce() -> String) {
    report::result(match form {
        Form::Text => text(),
        Form::Json => format!("{document:#}"),
        Form::Yaml => yaml::to_string(document).trim_end().to_owned(),
    });
}
