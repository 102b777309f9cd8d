//! The kinds of key for which kubewinch renews certificates: RSA, ECDSA and Ed25519.

use x509_parser::prelude::{FromDer, X509Certificate};

/// The object identifiers of RSA, elliptic-curve and Ed25519 public keys.
const SUPPORTED: [&str; 3] = ["1.2.840.113549.1.1.1", "1.2.840.10045.2.1", "1.3.101.112"];
/// Names for messages.
const OTHERS: [(&str, &str); 4] = [
    ("2.16.840.1.101.3.4.3.17", "ML-DSA-44"),
    ("2.16.840.1.101.3.4.3.18", "ML-DSA-65"),
    ("2.16.840.1.101.3.4.3.19", "ML-DSA-87"),
    ("1.3.101.113", "Ed448"),
];

/// Names the algorithm of a certificate's key, if it is not supported.
pub fn unsupported_key(certificate: &[u8]) -> Option<String> {
    let oid = X509Certificate::from_der(certificate).ok()?.1.public_key().algorithm.algorithm.to_id_string();
    let name = OTHERS.iter().find(|(known, _)| *known == oid).map_or(oid.as_str(), |(_, name)| name);
    (!SUPPORTED.contains(&oid.as_str())).then(|| name.to_owned())
}

/// Objects to a ClusterConfiguration's `encryptionAlgorithm` that is not supported. kubeadm would renew with new keys of
/// that kind, so signing the old keys again would silently leave the cluster on another algorithm.
pub fn unsupported_setting(algorithm: &str) -> Option<String> {
    let is_supported = algorithm.is_empty() || ["RSA", "ECDSA"].iter().any(|family| algorithm.starts_with(family));
    (!is_supported).then(|| unsupported("the ClusterConfiguration's encryptionAlgorithm", algorithm))
}

pub fn unsupported(subject: &str, algorithm: &str) -> String {
    format!("{subject} is {algorithm}, and kubewinch supports only RSA, ECDSA and Ed25519 keys")
}
