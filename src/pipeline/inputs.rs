//! The operator's `--config` file and `--patches` folder. Each file is read once, because it may be a pipe.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Kind, Result};
use crate::host::Disk;
use crate::kubeadm::patches::Patches;

const MAX_ENTRIES: usize = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputFile {
    /// The path as the operator gave it, for messages.
    pub name: String,
    pub text: String,
}

impl InputFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = Disk::system().require(path).map_err(|error| error.of_kind(Kind::Invalid))?;
        Ok(Self { name: path.to_string_lossy().into_owned(), text })
    }
}

/// The files in a patches folder that are named as patches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PatchFiles {
    pub folder: PathBuf,
    pub files: Vec<InputFile>,
}

impl PatchFiles {
    /// Also returns the parsed patches, with warnings about the files that were skipped.
    pub fn read(folder: &Path) -> Result<(Self, Patches)> {
        let (mut files, mut patches) = (Vec::new(), Patches::default());
        for path in walk(folder, &mut 0)? {
            patches.add(&path.to_string_lossy(), || {
                let file = InputFile::read(&path)?;
                files.push(file.clone());
                Ok(file.text)
            })?;
        }
        Ok((Self { folder: folder.to_owned(), files }, patches))
    }

    pub fn parse(&self) -> Result<Patches> {
        let mut patches = Patches::default();
        self.files.iter().try_for_each(|file| patches.add(&file.name, || Ok(file.text.clone())))?;
        Ok(patches)
    }
}

/// Lists files in lexical order, with subfolders, as kubeadm does. Links to folders and hidden folders are skipped.
fn walk(folder: &Path, seen: &mut usize) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Err(Error::invalid(format!("the patches folder {} does not exist", folder.display()))
            .hint("--patches takes a folder"));
    }
    let mut files = Vec::new();
    for entry in Disk::system().list(folder)? {
        *seen += 1;
        if *seen > MAX_ENTRIES {
            return Err(Error::invalid(format!("the patches folder holds more than {MAX_ENTRIES} files and folders"))
                .hint("check that --patches names the folder you meant"));
        }
        if !entry.is_dir() {
            files.push(entry);
        } else if !entry.is_symlink() && !entry.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b".") {
            files.extend(walk(&entry, seen)?);
        }
    }
    Ok(files)
}
