"""Keys that kubewinch cannot sign with are refused by every command that would renew."""

import certificates
from driver import APPLY, REFUSED, Lab


def test_ml_dsa_is_refused_before_any_renewal(shared: Lab) -> None:
    before = certificates.read_all(shared)
    with shared.restoring("kubeadm-config"):
        shared.store_config(shared.stored_config() | {"encryptionAlgorithm": "ML-DSA-65"})
        for result in (
            shared.kubewinch("certs", "renew"),
            shared.kubewinch(*APPLY),
            shared.start_roll("--dry-run").wait(),
            shared.sync("--renew-certs"),
        ):
            error = result.failed(REFUSED, within=120)
            assert "[CertificateKeys]" in error
            assert "is ML-DSA-65" in error
    assert certificates.read_all(shared) == before
