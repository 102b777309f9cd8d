//! A key that kubewinch cannot sign with is refused before any change.

use serde_json::{Value, json};

use crate::{edit_yaml, edited, stored_config, transcript};

#[test]
fn ml_dsa_blocks_an_upgrade_that_renews_even_with_the_checks_off() {
    let as_setting: fn(&mut Value) =
        |facts| edit_yaml(stored_config(facts), |config| config["encryptionAlgorithm"] = "ML-DSA-65".into());
    let as_key: fn(&mut Value) =
        |facts| facts["node"]["certificates"]["leaves"][0]["renewal"] = json!({"unsupported": "it is ML-DSA-65"});
    for capture in [as_setting, as_key].map(edited) {
        let run = |words: &str| transcript(&format!("upgrade {words}"), capture.path());
        for words in [
            "plan v1.34.3 --strict",
            "apply v1.34.3 --dry-run --ignore-preflight-errors=all",
            "apply v1.34.3 --dry-run --skip-phases=preflight",
        ] {
            let said = run(words);
            let is_named = said.contains("[CertificateKeys]") && said.contains("is ML-DSA-65");
            assert!(said.starts_with("status: 2") && is_named, "{words}: {said}");
        }
        let said = run("apply v1.34.3 --dry-run --certificate-renewal=false");
        assert!(said.starts_with("status: 0"), "{said}");
    }
}
