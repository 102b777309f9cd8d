//! Subject Alternative Names (SANs): those that a certificate has, and those that the configuration adds.

use std::net::IpAddr;

use x509_parser::extensions::GeneralName;
use x509_parser::prelude::X509Certificate;

/// The DNS names and IP addresses of a certificate, spelt as [`normalised`] does.
pub(super) fn of(certificate: &X509Certificate) -> Vec<String> {
    let text = |name: &GeneralName| match name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        GeneralName::IPAddress(bytes) => {
            let address = <[u8; 4]>::try_from(*bytes).map(IpAddr::from);
            Some(address.or(<[u8; 16]>::try_from(*bytes).map(IpAddr::from)).ok()?.to_canonical().to_string())
        }
        _ => None,
    };
    let extension = certificate.subject_alternative_name().ok().flatten();
    extension.iter().flat_map(|extension| &extension.value.general_names).filter_map(text).collect()
}

/// Returns the one spelling of an IP address, a DNS name or a wildcard name, or `None` if it is none of them.
pub fn normalised(name: &str) -> Option<String> {
    if let Ok(address) = name.parse::<IpAddr>() {
        return Some(address.to_canonical().to_string());
    }
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_valid = name.len() <= 253 && name.strip_prefix("*.").unwrap_or(name).split('.').all(is_label);
    is_valid.then(|| name.to_ascii_lowercase())
}
