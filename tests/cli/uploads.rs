//! The agent's side of an upload.

use std::io::{Seek, Write};
use std::process::{Command, Output};

fn decompress(upload: &[u8]) -> Output {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(upload).and_then(|()| input.rewind()).unwrap();
    Command::new(env!("CARGO_BIN_EXE_kubewinch")).args(["agent", "decompress"]).stdin(input).output().unwrap()
}

#[test]
fn an_upload_arrives_whole_or_fails() {
    let mut dice = fastrand::Rng::with_seed(1);
    let content: Vec<u8> = (0..500_000).map(|_| dice.u8(..16)).collect();
    let upload = zstd::encode_all(&content[..], 1).unwrap();
    let whole = decompress(&upload);
    assert!(whole.status.success() && whole.stdout == content);

    let cut = decompress(&upload[..upload.len() / 2]);
    assert!(!cut.status.success());
    assert!(String::from_utf8_lossy(&cut.stderr).contains("cannot store an upload"));
}
