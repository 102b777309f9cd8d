//! Packs release files into one .tar.gz and unpacks it, without an external `tar`.

use std::fs::File;
use std::io;
use std::path::Path;

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::{Asset, LARGEST_FILE};
use crate::error::{Context, Error, Result};

/// Writes each file at its path in the release tree, with its checksum beside it.
pub fn pack(files: &[(String, Asset)], destination: &Path) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = std::path::absolute(destination)?.parent().map(Path::to_owned).unwrap_or_default();
        let draft = tempfile::Builder::new()
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))
            .tempfile_in(folder)?;
        let mut archive = tar::Builder::new(GzEncoder::new(draft, flate2::Compression::fast()));
        for (path, asset) in files {
            let mut append = |path: &str, mode, size, content: &mut dyn io::Read| {
                let mut header = tar::Header::new_gnu();
                header.set_mode(mode);
                header.set_size(size);
                archive.append_data(&mut header, path, content)
            };
            append(path, 0o755, asset.path.metadata()?.len(), &mut File::open(&asset.path)?)?;
            append(&format!("{path}.sha256"), 0o644, asset.sha256.len() as u64, &mut asset.sha256.as_bytes())?;
        }
        let draft = archive.into_inner()?.finish()?;
        draft.as_file().sync_all()?;
        draft.persist(destination).map(drop).map_err(|error| error.error)
    };
    write()
        .context(format!("cannot write {}", destination.display()))
        .map_err(|error| error.hint("check the folder and its free space"))
}

/// Unpacks a bundle into a new temporary directory in `cache`. Only regular files are unpacked, and never outside that
/// directory.
pub fn unpack(bundle: &Path, cache: &Path) -> Result<TempDir> {
    let folder = std::fs::create_dir_all(cache).and_then(|()| tempfile::tempdir_in(cache)).context(cache.display())?;
    let read = || -> io::Result<()> {
        for entry in tar::Archive::new(GzDecoder::new(File::open(bundle)?)).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() && entry.size() <= LARGEST_FILE {
                entry.unpack_in(folder.path())?;
            }
        }
        Ok(())
    };
    read().map_err(|error| {
        Error::invalid(format!("cannot unpack {}: {}", bundle.display(), crate::error::root_cause(&error)))
            .hint("make a bundle with `kubewinch bundle VERSION`, and check the space in --cache-dir")
    })?;
    Ok(folder)
}
