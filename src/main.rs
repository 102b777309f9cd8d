use std::process::ExitCode;

fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_builtin_name_lookup();
    kubewinch::run(std::env::args_os())
}

/// Restricts host name lookups to glibc's built-in `files` and `dns`. A statically linked glibc would otherwise load
/// the NSS modules in nsswitch.conf, and crash if they were built for another glibc version.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_builtin_name_lookup() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both are valid C strings that outlive the call, and no other thread exists yet.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}
