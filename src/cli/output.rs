//! Prints a command's result in the form that `--output` asks for.

use super::args::shared::Form;
use crate::{report, yaml};

pub fn print(form: Form, document: &serde_json::Value, text: impl FnOnce() -> String) {
    report::result(match form {
        Form::Text => text(),
        Form::Json => format!("{document:#}"),
        Form::Yaml => yaml::to_string(document).trim_end().to_owned(),
    });
}
