use serde_json::json;

use super::*;

#[test]
fn secrets_are_masked_in_every_position() {
    let mut value = json!({
        "command": ["x", "--oidc-client-secret=a s3cret", "--api-token", "a s3cret", "--url=https://me:s3cret@host/a"],
        "env": [
            {"name": "AWS_SECRET_ACCESS_KEY", "value": "s3cret"},
            {"name": "KEY", "value": "s3cret"},
            {"name": "SECRET_KEY_BASE", "value": "s3cret"},
            {"name": "https_proxy", "value": "me:s3cret@proxy:3128"},
            {"name": "PEM", "value": "-----BEGIN EC PRIVATE KEY-----\ns3cret\n"},
        ],
        "data": {"config": "a: 1 # s3cret\nextraArgs:\n  root-password: s3cret\n"},
        "applied": "{\"token\":\"s3cret\"}",
        "flags": "ARGS=\"--a=1 --storage-driver-password=s3cret\"\n",
    });
    document(&mut value);
    assert!(!value.to_string().contains("s3cret"), "{value}");
    assert_eq!(value["flags"], "ARGS=\"--a=1 --storage-driver-password=REDACTED\"\n");
}

#[test]
fn in_free_text_only_the_secret_is_masked() {
    for (line, expected) in [
        ("run --token s3cret now", "run --token REDACTED now"),
        ("FLAG: --password=\"a s3cret\" ok", "FLAG: --password=\"REDACTED\" ok"),
        ("ARGS=\"--password=a s3cret --v=2\"", "ARGS=\"--password=REDACTED --v=2\""),
        ("ARGS=\"--v=2 --password='a s3cret'\"", "ARGS=\"--v=2 --password='REDACTED'\""),
        ("got {\"token\":\"a s3cret\",\"b\":1}", "got {\"token\":\"REDACTED\",\"b\":1}"),
        ("Authorization: Bearer s3cret\nnext", "Authorization: Bearer REDACTED\nnext"),
        ("\x1b[32m+- --token=s3cret\x1b[0m", "\x1b[32m+- --token=REDACTED\x1b[0m"),
    ] {
        assert_eq!(text(line), expected);
    }
}

#[test]
fn a_secret_from_an_input_is_masked_wherever_it_appears() {
    remember(&json!({"args": ["--vault-token=first 7q2w9e"], "clientSecret": "kubernetes"}));
    assert_eq!(text("kubernetes cannot use first 7q2w9e here"), "kubernetes cannot use REDACTED here");
}

#[test]
fn ordinary_settings_are_not_masked() {
    let original = json!({
        "command": ["--kubelet-client-key=/etc/kubernetes/pki/a.key", "--use-service-account-credentials=true"],
        "tolerations": [{"key": "node-role.kubernetes.io/control-plane"}],
        "image": "docker://a/b@sha256:ab",
        "data": {"config": "a:   1\nb: 2\n"},
    });
    let mut value = original.clone();
    document(&mut value);
    assert_eq!(value, original);
}

/// A node masks its report, and the coordinator masks it again.
#[test]
fn fuzz_masking_twice_equals_masking_once() {
    let samples = ["A=\"--token=a b --key 'c d' --x=https://u:p@h\"\n{\"token\":\"é\"} Bearer x --password=\\\"y\\\""];
    crate::fuzz::texts(&samples, |input| {
        let once = text(input);
        assert_eq!(text(&once), once);
        document(&mut json!({"a_proxy": input, "list": ["--key", input, input]}));
    });
}
