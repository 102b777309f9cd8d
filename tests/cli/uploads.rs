//! The agent's side of an upload.

use std::io::{Seek, Write};
use std::process::{Command, Output};

/// Returns how the agent ended, and the file that it wrote.
fn decompress(upload: &[u8]) -> (Output, Vec<u8>) {
    let (mut input, stored) = (tempfile::tempfile().unwrap(), tempfile::NamedTempFile::new().unwrap());
    input.write_all(upload).and_then(|()| input.rewind()).unwrap();
    let mut agent = Command::new(env!("CARGO_BIN_EXE_kubewinch"));
    let output = agent.args(["agent", "decompress"]).stdin(input).stdout(stored.reopen().unwrap()).output().unwrap();
    (output, std::fs::read(stored.path()).unwrap())
}

#[test]
fn an_upload_arrives_whole_or_fails() {
    let mut dice = fastrand::Rng::with_seed(1);
    // This is more than the agent syncs at once.
    let content: Vec<u8> = (0..5_000_000).map(|_| dice.u8(..16)).collect();
    let upload = zstd::encode_all(&content[..], 1).unwrap();
    let (whole, stored) = decompress(&upload);
    assert!(whole.status.success() && stored == content);

    let (cut, _) = decompress(&upload[..upload.len() / 2]);
    assert!(!cut.status.success());
    assert!(String::from_utf8_lossy(&cut.stderr).contains("cannot store an upload"));
}
