//! openssl issues the certificates, and verifies the renewed ones.

use std::process::Command;

use super::*;

const PKI: &str = "/etc/kubernetes/pki";
const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);
const EC: &str = "ec -pkeyopt ec_paramgen_curve:P-256";

/// A node with a CA and an API server certificate that it has signed.
struct Fixture {
    disk: Disk,
    _root: tempfile::TempDir,
}

impl Fixture {
    fn new(key_type: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let fixture = Self { disk: Disk::under(root.path()), _root: root };
        std::fs::create_dir_all(fixture.disk.locate(PKI).join("etcd")).unwrap();
        fixture.make_ca("ca", key_type);
        fixture.issue("apiserver", "ca");
        fixture
    }

    fn sh(&self, script: &str) -> String {
        let output = Command::new("sh").args(["-ec", script]).current_dir(self.disk.locate(PKI)).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn make_ca(&self, name: &str, key_type: &str) {
        let subject = name.replace('/', "-");
        self.sh(&format!(
            "openssl req -x509 -newkey {key_type} -nodes -subj /CN={subject} -keyout {name}.key -out {name}.crt"
        ));
    }

    fn issue(&self, name: &str, ca: &str) {
        self.sh(&format!(
            "openssl req -x509 -newkey {EC} -nodes -subj /O=team/CN=leaf -CA {ca}.crt -CAkey {ca}.key -days 10 \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:api.example,IP:10.0.0.1 \
             -addext extendedKeyUsage=serverAuth -keyout {name}.key -out {name}.crt"
        ));
    }

    /// Gives a certificate an ML-DSA-65 key, which openssl has only from 3.5. Its signature is then wrong.
    fn use_ml_dsa(&self, name: &str) {
        use x509_cert::der::{Any, Decode, Encode};
        // PKCS #8 with the key as a seed, as in RFC 9881.
        let head = b"\x30\x34\x02\x01\x00\x30\x0b\x06\x09\x60\x86\x48\x01\x65\x03\x04\x03\x12\x04\x22\x80\x20";
        let pkcs8 = [&head[..], &[7; 32]].concat();
        let key = rustls::crypto::aws_lc_rs::sign::any_supported_type(&pkcs8.clone().try_into().unwrap()).unwrap();
        let old = first_certificate(&self.sh(&format!("cat {name}.crt")), name.as_ref()).unwrap();
        let mut certificate = Vec::<Any>::from_der(&old).unwrap();
        let mut fields: Vec<Any> = certificate[0].decode_as().unwrap();
        fields[6] = Any::from_der(&key.public_key().unwrap()).unwrap();
        certificate[0] = Any::encode_from(&fields).unwrap();
        for (ending, label, der) in
            [("key", "PRIVATE KEY", pkcs8), ("crt", "CERTIFICATE", certificate.to_der().unwrap())]
        {
            let pem = format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64.encode(der));
            self.disk.write(format!("{PKI}/{name}.{ending}"), &pem, 0o600).unwrap();
        }
    }

    fn leaves(&self, local_etcd: bool) -> Vec<LeafState> {
        inventory(&self.disk, PKI.as_ref(), local_etcd).unwrap().leaves
    }

    fn first(&self) -> LeafState {
        self.leaves(true).remove(0)
    }

    fn renew_first(&self) {
        renew(&self.disk, &self.first().leaf, YEAR, &[]).unwrap();
    }
}

#[test]
fn a_renewal_changes_only_the_dates_and_the_serial_with_every_kind_of_ca_key() {
    for key_type in ["rsa:2048", EC, "ec -pkeyopt ec_paramgen_curve:P-384", "ed25519"] {
        let fixture = Fixture::new(key_type);
        let identity = || {
            fixture
                .sh("openssl x509 -in apiserver.crt -noout -text -certopt no_serial,no_validity,no_sigdump,no_signame")
        };
        let (before, serial) = (identity(), fixture.first().summary.serial);
        fixture.renew_first();
        assert_eq!(identity(), before);
        assert_ne!(fixture.first().summary.serial, serial);
        fixture.sh("openssl verify -CAfile ca.crt -purpose sslserver apiserver.crt");
        fixture.sh(&format!("openssl x509 -in apiserver.crt -checkend {}", YEAR.as_secs() - 3600));
    }
}

#[test]
fn a_renewal_keeps_the_rest_of_the_file() {
    let fixture = Fixture::new(EC);
    fixture.sh("(echo '# ours'; cat apiserver.crt ca.crt) >chain; mv chain apiserver.crt");
    fixture.renew_first();
    let text = fixture.sh("cat apiserver.crt");
    assert!(text.starts_with("# ours\n") && text.ends_with(&fixture.sh("cat ca.crt")), "{text}");
}

#[test]
fn a_kubeconfigs_certificate_is_renewed_where_it_is_stored() {
    let fixture = Fixture::new(EC);
    fixture.issue("admin", "ca");
    let write = |user: &str| {
        let text = format!(
            "# ours\ncurrent-context: c\ncontexts: [{{name: c, context: {{user: u}}}}]\n\
             users:\n- name: u\n  user:\n    {user}\n"
        );
        fixture.disk.write("/etc/kubernetes/admin.conf", &text, 0o600).unwrap();
    };
    write(&format!("{EMBEDDED}: {}", fixture.sh("base64 -w0 admin.crt")));
    fixture.renew_first();
    assert!(fixture.sh("cat ../admin.conf").starts_with("# ours\n"));
    fixture.sh("awk '/-data/ {print $2}' ../admin.conf | base64 -d | openssl x509 -checkend 8640000");

    write("client-certificate: pki/admin.crt");
    fixture.renew_first();
    fixture.sh("openssl x509 -in admin.crt -checkend 8640000");

    write("token: abc");
    assert_eq!(fixture.first().leaf.name, "apiserver");
}

#[test]
fn a_certificate_is_external_without_the_ca_key_or_with_another_issuer() {
    let fixture = Fixture::new(EC);
    assert_eq!(fixture.first().renewal, Renewal::Possible);
    fixture.sh("mv ca.key away");
    assert_eq!(fixture.first().renewal, Renewal::External);
    fixture.sh("mv away ca.key");
    fixture.make_ca("corporate", EC);
    fixture.issue("apiserver", "corporate");
    assert_eq!(fixture.first().renewal, Renewal::External);
}

#[test]
fn a_ca_key_that_is_damaged_or_does_not_match_is_named() {
    for damage in ["echo >ca.key", "cp apiserver.key ca.key"] {
        let fixture = Fixture::new(EC);
        fixture.sh(damage);
        assert!(matches!(fixture.first().renewal, Renewal::Broken(reason) if reason.contains("ca.key")), "{damage}");
    }
}

#[test]
fn a_key_that_we_cannot_sign_with_is_named_before_any_renewal() {
    for name in ["ca", "apiserver"] {
        let fixture = Fixture::new(EC);
        fixture.use_ml_dsa(name);
        let reason = fixture.first().unsupported("RSA-2048").unwrap();
        assert!(reason.contains(&format!("{name}.crt is ML-DSA-65")), "{reason}");
        fixture.sh("rm ca.key");
        assert_eq!(fixture.first().unsupported("ML-DSA-65"), None);
    }
    assert!(Fixture::new("ed448").first().unsupported("").unwrap().contains("ca.crt is Ed448"));
    let usual = Fixture::new(EC).first();
    let is_refused = ["", "RSA-4096", "ECDSA-P384", "ML-DSA-44"].map(|setting| usual.unsupported(setting).is_some());
    assert_eq!(is_refused, [false, false, false, true]);
}

#[test]
fn during_a_ca_rotation_the_ca_that_has_the_key_signs() {
    let fixture = Fixture::new(EC);
    fixture.make_ca("next", EC);
    fixture.sh("cat next.crt >>ca.crt; cp next.key ca.key");
    fixture.renew_first();
    fixture.sh("openssl verify -CAfile next.crt apiserver.crt");
}

#[test]
fn an_external_etcds_certificates_are_left_out() {
    let fixture = Fixture::new(EC);
    fixture.make_ca("etcd/ca", EC);
    fixture.issue("apiserver-etcd-client", "etcd/ca");
    assert_eq!([true, false].map(|local_etcd| fixture.leaves(local_etcd).len()), [2, 1]);
}

#[test]
fn a_damaged_certificate_is_an_error_that_names_its_file() {
    for damage in [": >apiserver.crt", "sed -i 2,3d apiserver.crt"] {
        let fixture = Fixture::new(EC);
        fixture.sh(damage);
        assert!(inventory(&fixture.disk, PKI.as_ref(), true).unwrap_err().cause.contains("apiserver.crt"), "{damage}");
    }
}

#[test]
fn expiry_is_near_within_30_days_or_half_of_a_short_lifetime() {
    let (summary, days) = (Fixture::new(EC).first().summary, |count: i64| SignedDuration::from_hours(24 * count));
    let start = summary.not_before;
    assert!(!summary.expires_soon(start + days(4)) && summary.expires_soon(start + days(6)));
    let yearly = Summary { not_after: start + YEAR, ..summary };
    assert!(!yearly.expires_soon(start + days(334)) && yearly.expires_soon(start + days(336)));
    assert!(yearly.outlasts(start, days(364)) && !yearly.outlasts(start, YEAR));
}

#[test]
fn only_a_component_that_reads_its_certificate_once_is_restarted() {
    let server = Fixture::new(EC).first();
    let named = |name: &str| LeafState { leaf: Leaf { name: name.into(), ..server.leaf.clone() }, ..server.clone() };
    let renewed = [&server, &named("scheduler.conf"), &named("admin.conf")];
    assert!(matches!(
        reload_steps(&renewed, &[])[..],
        [
            Step::AwaitCertificate { component: Component::ApiServer, .. },
            Step::RestartPod { component: Component::Scheduler }
        ]
    ));
    assert!(reload_steps(&renewed, &[Component::ApiServer, Component::Scheduler]).is_empty());
}

#[test]
fn added_names_join_those_that_the_certificate_has() {
    let fixture = Fixture::new(EC);
    let added = ["*.Apps.example", "192.0.2.7", "2001:DB8:0::1"].map(|name| names::normalised(name).unwrap());
    renew(&fixture.disk, &fixture.first().leaf, YEAR, &added).unwrap();
    for check in ["hostname api.example", "hostname a.apps.example", "ip 10.0.0.1", "ip 192.0.2.7", "ip 2001:db8::1"] {
        fixture.sh(&format!("openssl verify -CAfile ca.crt -purpose sslserver -verify_{check} apiserver.crt"));
    }
    assert!(fixture.first().summary.alt_names.unwrap().ends_with(&added));
    for name in ["", "a b", "https://a", "a..b", "-a.b", "a.*.b", "é.example", "a_b"] {
        assert_eq!(names::normalised(name), None, "{name}");
    }
}
