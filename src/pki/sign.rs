//! Signing a certificate again, with its subject, key and extensions exactly as they were, except for added SANs.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use jiff::{SignedDuration, Timestamp};
use rustls::SignatureScheme;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::SigningKey;
use x509_cert::builder::profile::BuilderProfile;
use x509_cert::builder::{Builder, CertificateBuilder};
use x509_cert::der::asn1::{Any, BitString, Ia5String, ObjectIdentifier, OctetString};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::pem::LineEnding;
use x509_cert::der::{Decode, Document, Encode, EncodePem};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{AuthorityKeyIdentifier, SubjectAltName, SubjectKeyIdentifier};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::spki::{self, AlgorithmIdentifierOwned, SubjectPublicKeyInfoRef};
use x509_cert::time::{Time, Validity};
use x509_cert::{Certificate, TbsCertificate};

use crate::error::{Error, Result};
use crate::host::Disk;

/// How far `notBefore` is set in the past, so that a node whose clock is slightly behind accepts the certificate.
const BACKDATING: SignedDuration = SignedDuration::from_mins(5);

const ALGORITHMS: [(SignatureScheme, &str); 5] = [
    (SignatureScheme::RSA_PKCS1_SHA256, "1.2.840.113549.1.1.11"),
    (SignatureScheme::ECDSA_NISTP256_SHA256, "1.2.840.10045.4.3.2"),
    (SignatureScheme::ECDSA_NISTP384_SHA384, "1.2.840.10045.4.3.3"),
    (SignatureScheme::ECDSA_NISTP521_SHA512, "1.2.840.10045.4.3.4"),
    (SignatureScheme::ED25519, "1.3.101.112"),
];

type AnyError = Box<dyn std::error::Error>;

/// A CA whose private key is on this node.
pub struct Signer {
    key: Arc<dyn SigningKey>,
    certificate: Certificate,
    /// The subject of each certificate in the CA file, which has several during a CA rotation.
    trusted: Vec<Name>,
}

impl Signer {
    /// Loads a CA's certificate and key. Returns `None` if the key is not on this node, as with an external CA.
    pub fn load(disk: &Disk, ca_path: &Path) -> Result<Option<Self>> {
        let key_path = ca_path.with_extension("key");
        let Some(key) = disk.read(&key_path)? else { return Ok(None) };
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
        let key = key
            .and_then(|key| rustls::crypto::aws_lc_rs::sign::any_supported_type(&key).ok())
            .ok_or_else(|| Error::failed(format!("{} contains no usable private key", key_path.display())))?;
        let bundle: Vec<Certificate> = CertificateDer::pem_slice_iter(disk.require(ca_path)?.as_bytes())
            .filter_map(|der| Certificate::from_der(&der.ok()?).ok())
            .collect();
        let public = key.public_key().map(|public| public.to_vec());
        let certificate = bundle
            .iter()
            .find(|certificate| certificate.tbs_certificate().subject_public_key_info().to_der().ok() == public)
            .ok_or_else(|| Error::failed(format!("{} is not the key of {}", key_path.display(), ca_path.display())))?
            .clone();
        let trusted = bundle.iter().map(|certificate| certificate.tbs_certificate().subject().clone()).collect();
        Ok(Some(Self { key, certificate, trusted }))
    }

    /// Whether this CA issued the certificate. One from another issuer must not be renewed: an operator installed it,
    /// and clients may trust only that issuer.
    pub fn may_renew(&self, leaf: &[u8]) -> bool {
        Certificate::from_der(leaf).is_ok_and(|leaf| self.trusted.contains(leaf.tbs_certificate().issuer()))
    }

    /// The CA's own certificate as DER.
    pub fn certificate(&self) -> Option<Vec<u8>> {
        self.certificate.to_der().ok()
    }

    /// The new certificate as PEM.
    pub fn reissue(&self, leaf: &[u8], valid_for: SignedDuration, added_names: &[String]) -> Result<String> {
        self.try_reissue(leaf, valid_for, added_names)
            .map_err(|error| Error::failed(format!("cannot sign it: {error}")))
    }

    fn try_reissue(&self, leaf: &[u8], valid_for: SignedDuration, added_names: &[String]) -> Result<String, AnyError> {
        let old = Certificate::from_der(leaf)?;
        let old = old.tbs_certificate();
        let profile = ExactProfile {
            issuer: self.certificate.tbs_certificate().subject().clone(),
            subject: old.subject().clone(),
            extensions: with_names(self.extensions_for(old)?, added_names)?,
        };
        let now = Timestamp::now();
        let time = |offset| Ok::<_, AnyError>(Time::try_from(SystemTime::from(now.checked_add(offset)?))?);
        let validity = Validity::new(time(-BACKDATING)?, time(valid_for)?);
        let mut serial = [0; 8];
        aws_lc_rs::rand::fill(&mut serial).map_err(|_| "no random numbers")?;
        serial[0] = serial[0] & 0x7f | 0x40;

        let signer = self.key.choose_scheme(&ALGORITHMS.map(|(scheme, _)| scheme)).ok_or("unknown kind of key")?;
        let (_, oid) = ALGORITHMS.iter().find(|(scheme, _)| *scheme == signer.scheme()).ok_or("unknown kind of key")?;
        let issuer = Issuer {
            public_key: PublicKey(self.certificate.tbs_certificate().subject_public_key_info().to_der()?),
            algorithm: AlgorithmIdentifierOwned {
                oid: ObjectIdentifier::new_unwrap(oid),
                parameters: (signer.scheme() == SignatureScheme::RSA_PKCS1_SHA256).then(Any::null),
            },
        };
        let key = old.subject_public_key_info().clone();
        let mut builder = CertificateBuilder::new(profile, SerialNumber::new(&serial)?, validity, key)?;
        let signature = signer.sign(&builder.finalize(&issuer)?)?;
        Ok(builder.assemble(BitString::from_bytes(&signature)?, &issuer)?.to_pem(LineEnding::LF)?)
    }

    /// Returns the old extensions with only the Authority Key Identifier updated, in case the CA was rotated.
    fn extensions_for(&self, old: &TbsCertificate) -> Result<Vec<Extension>, AnyError> {
        let identifier = self.certificate.tbs_certificate().get_extension::<SubjectKeyIdentifier>()?;
        let mut extensions = old.extensions().cloned().unwrap_or_default();
        for extension in extensions.iter_mut().filter(|extension| extension.extn_id == AuthorityKeyIdentifier::OID) {
            let key_identifier = identifier.as_ref().map(|(_, identifier)| identifier.0.clone());
            let authority_key_id = AuthorityKeyIdentifier { key_identifier, ..Default::default() };
            extension.extn_value = OctetString::new(authority_key_id.to_der()?)?;
        }
        Ok(extensions)
    }
}

/// Appends DNS names and IP addresses to the Subject Alternative Name extension, which is created if need be.
fn with_names(mut extensions: Vec<Extension>, added: &[String]) -> Result<Vec<Extension>, AnyError> {
    if added.is_empty() {
        return Ok(extensions);
    }
    let present = extensions.extract_if(.., |extension| extension.extn_id == SubjectAltName::OID).next();
    let names = present.as_ref().map(|extension| SubjectAltName::from_der(extension.extn_value.as_bytes()));
    let mut names = names.transpose()?.unwrap_or_default();
    for name in added {
        names.0.push(match name.parse::<std::net::IpAddr>() {
            Ok(address) => address.into(),
            Err(_) => GeneralName::DnsName(Ia5String::new(name)?),
        });
    }
    let (critical, extn_value) = (present.is_some_and(|old| old.critical), OctetString::new(names.to_der()?)?);
    extensions.push(Extension { extn_id: SubjectAltName::OID, critical, extn_value });
    Ok(extensions)
}

/// A builder profile that uses exactly these fields, so that the builder adds no extensions of its own.
struct ExactProfile {
    issuer: Name,
    subject: Name,
    extensions: Vec<Extension>,
}

impl BuilderProfile for ExactProfile {
    fn get_issuer(&self, _: &Name) -> Name {
        self.issuer.clone()
    }

    fn get_subject(&self) -> Name {
        self.subject.clone()
    }

    fn build_extensions(
        &self,
        _: SubjectPublicKeyInfoRef<'_>,
        _: SubjectPublicKeyInfoRef<'_>,
        _: &TbsCertificate,
    ) -> x509_cert::builder::Result<Vec<Extension>> {
        Ok(self.extensions.clone())
    }
}

/// The CA's public key and signature algorithm, which the builder requires. rustls does the actual signing.
struct Issuer {
    public_key: PublicKey,
    algorithm: AlgorithmIdentifierOwned,
}

#[derive(Clone)]
struct PublicKey(Vec<u8>);

impl spki::EncodePublicKey for PublicKey {
    fn to_public_key_der(&self) -> spki::Result<Document> {
        Ok(Document::try_from(self.0.as_slice())?)
    }
}

impl signature::Keypair for Issuer {
    type VerifyingKey = PublicKey;

    fn verifying_key(&self) -> PublicKey {
        self.public_key.clone()
    }
}

impl spki::DynSignatureAlgorithmIdentifier for Issuer {
    fn signature_algorithm_identifier(&self) -> spki::Result<AlgorithmIdentifierOwned> {
        Ok(self.algorithm.clone())
    }
}
