//! Packs release files into one .tar.gz and unpacks it, without an external `tar`.

use std::fs::File;
use std::io;
use std::path::Path;

use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::{Asset, LARGEST_FILE};
use crate::error::{Context, Error, Result};

/// The limits for a bundle. One with three architectures and ten releases has 180 entries, and unpacks to 6 GiB.
const MAX_ENTRIES: usize = 10_000;
const MAX_BYTES: u64 = 32 << 30;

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
        let (mut archive, mut total) = (tar::Archive::new(GzDecoder::new(File::open(bundle)?)), 0);
        // Raw entries, because the tar library would otherwise read a long-name entry of any size into memory.
        for (count, entry) in archive.entries()?.raw(true).enumerate() {
            let mut entry = entry?;
            total += entry.size().min(MAX_BYTES);
            if entry.size() > LARGEST_FILE || total > MAX_BYTES || count >= MAX_ENTRIES {
                let limits =
                    format!("{} GiB a file, {} GiB or {MAX_ENTRIES} files", LARGEST_FILE >> 30, MAX_BYTES >> 30);
                return Err(io::Error::other(format!("it holds more than {limits}")));
            }
            if entry.header().entry_type().is_file() {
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn header(path: &str, size: u64) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(size);
        header.set_mode(0o644);
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    /// Also checks that nothing is left beside the bundle, wherever its paths lead.
    fn unpack_tar(tar: &[u8]) -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("bundle.tar.gz");
        GzEncoder::new(File::create(&path).unwrap(), flate2::Compression::none()).write_all(tar).unwrap();
        let outcome = unpack(&path, folder.path()).map(drop);
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
        outcome
    }

    #[test]
    fn a_bundle_past_the_limits_is_refused_before_it_is_unpacked() {
        for tar in [header("kubelet", 2 << 30), header("../empty", 0).repeat(MAX_ENTRIES + 1)] {
            assert!(unpack_tar(&tar).unwrap_err().cause.contains("it holds more than"));
        }
    }

    #[test]
    fn fuzz_a_damaged_bundle_writes_nothing_outside_its_folder() {
        let tar = [header("v1/kubelet", 5), vec![b'x'; 512], header("../outside", 0), header("/v1/b", 0)].concat();
        crate::fuzz::bytes(&[tar], |tar| drop(unpack_tar(tar)));
    }
}
