//! Tells a TLS handshake that failed on a certificate from a server that is down.

use rustls::{AlertDescription, CertificateError};

use crate::error::{Error, Reason};

pub(super) const CREDENTIAL_HINT: &str = "the credential was not accepted; see `kubewinch certs check-expiration`";

/// Adds the reason and a hint to `error`, if `cause` is a certificate that either side has rejected.
pub(super) fn explain(error: Error, cause: &(dyn std::error::Error + 'static)) -> Error {
    use AlertDescription::{
        BadCertificate, CertificateExpired, CertificateRequired, CertificateRevoked, CertificateUnknown, UnknownCA,
        UnsupportedCertificate,
    };
    let hint = match find(cause) {
        Some(rustls::Error::InvalidCertificate(
            CertificateError::Expired | CertificateError::ExpiredContext { .. },
        )) => "run `kubewinch certs renew` on each control plane; it works while the API is down",
        Some(rustls::Error::InvalidCertificate(_)) => {
            "check that the kubeconfig and its context are those of the cluster at this address"
        }
        Some(rustls::Error::AlertReceived(
            BadCertificate
            | CertificateExpired
            | CertificateRequired
            | CertificateRevoked
            | CertificateUnknown
            | UnknownCA
            | UnsupportedCertificate,
        )) => CREDENTIAL_HINT,
        _ => return error,
    };
    error.because(Reason::Authentication).hint(hint)
}

/// Searches an error's causes. An I/O error's `source` skips the error that it wraps, so that one is unwrapped here.
fn find<'a>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a rustls::Error> {
    match error.downcast_ref::<std::io::Error>() {
        Some(io) => find(io.get_ref()?),
        None => error.downcast_ref().or_else(|| find(error.source()?)),
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};
    use serde_json::json;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;
    use crate::api::Api;
    use crate::api::fake::make_ca;
    use crate::api::kubeconfig::KubeconfigRef;

    /// Serves on loopback with the certificate `ours`, and answers with `status`. Without one it hangs up at once, as a
    /// load balancer with no backend does.
    async fn error_from(folder: &Path, trusted: &str, status: Option<u16>) -> Error {
        let chain = vec![CertificateDer::from_pem_file(folder.join("ours.crt")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(folder.join("ours.key")).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.with_single_cert(chain, key).unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = format!("https://{}", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let ((stream, _), status) = (listener.accept().await.ok()?, status?);
            let mut stream = acceptor.accept(stream).await.ok()?;
            stream.read_buf(&mut Vec::with_capacity(4096)).await.ok()?;
            stream.write_all(format!("HTTP/1.1 {status} No\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.ok()
        });
        let kubeconfig = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": server, "certificate-authority": trusted}}],
            "users": [{"name": "u", "user": {}}],
        });
        std::fs::write(folder.join("config"), kubeconfig.to_string()).unwrap();
        let api = Api::connect(&KubeconfigRef::at(folder.join("config"))).await.unwrap();
        // The typed client wraps each error once more.
        let api = api.with_retry_timeout(std::time::Duration::ZERO);
        crate::api::lease::live_holder(&api).await.unwrap_err()
    }

    #[tokio::test]
    async fn another_clusters_certificate_and_a_rejected_credential_are_told_from_an_outage() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["ours", "theirs"] {
            make_ca(folder.path(), name);
        }
        for (trusted, status, is_rejection, hint) in [
            ("theirs.crt", Some(200), true, "those of the cluster at this address"),
            ("ours.crt", Some(401), true, "was not accepted"),
            ("ours.crt", Some(503), false, "health"),
            ("ours.crt", None, false, "control plane is running"),
        ] {
            let error = error_from(folder.path(), trusted, status).await;
            assert_eq!(error.is_authentication(), is_rejection, "{error}");
            assert!(error.hint.as_ref().unwrap().contains(hint), "{error:?}");
        }
    }

    #[test]
    fn an_expired_serving_certificate_leads_to_its_renewal() {
        let cause = std::io::Error::other(std::io::Error::other(rustls::Error::from(CertificateError::Expired)));
        let error = explain(Error::failed("expired"), &cause);
        assert!(error.is_authentication() && error.hint.unwrap().contains("certs renew"));
    }
}
