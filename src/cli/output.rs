//! Prints a command's result in the form that `--output` asks for.

use super::args::shared::Form;
use crate::{report, yaml};

pub fn print(form: Form, document: &serde_json::Value, text: impl FnOnce() -> String) {
    match form {
        Form::Text => report::result(text()),
        Form::Json => report::document(document.clone(), |masked| format!("{masked:#}")),
        Form::Yaml => report::document(document.clone(), |masked| yaml::to_string(masked).trim_end().to_owned()),
    }
}
