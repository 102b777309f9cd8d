//! The `version` and `completion` commands, and man page generation.

use std::path::Path;

use serde_json::json;

use super::args::shared::Form;
use super::args::{VersionForm, definition};
use super::output;
use crate::error::{Context, Result};
use crate::kubeadm::release::Release;
use crate::report;

pub const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));

pub fn version(form: VersionForm) -> Result<()> {
    let minors = |tried: bool| -> Vec<_> {
        let targets =
            Release::all().filter(|release| Release::target(&release.version).is_ok() && release.tried() == tried);
        targets.map(|release| format!("1.{}", release.version.minor())).collect()
    };
    let document = json!({"version": VERSION, "triedMinors": minors(true), "untriedMinors": minors(false)});
    let text = || match form {
        VersionForm::Short => VERSION.to_owned(),
        _ => format!(
            "kubewinch {VERSION}\nUpgrades to {}; untried: {}",
            minors(true).join(", "),
            minors(false).join(", ")
        ),
    };
    let form = match form {
        VersionForm::Json => Form::Json,
        VersionForm::Yaml => Form::Yaml,
        VersionForm::Text | VersionForm::Short => Form::Text,
    };
    output::print(form, &document, text);
    Ok(())
}

pub fn completion(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut definition(), "kubewinch", &mut script);
    report::print(&String::from_utf8_lossy(&script));
    Ok(())
}

pub fn man_pages(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(definition(), folder))
        .context(folder.display())
}
