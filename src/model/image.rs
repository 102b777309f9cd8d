use super::Version;

/// An image reference, split so that its repository and its tag can be changed independently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Image<'a> {
    pub repository: &'a str,
    /// All that follows the repository, as in `:v1.34.3@sha256:…`.
    pub suffix: &'a str,
}

impl<'a> Image<'a> {
    pub fn parse(reference: &'a str) -> Self {
        // A colon before the last slash belongs to the registry's port.
        let name = reference.rfind('/').map_or(0, |slash| slash + 1);
        let end = reference[name..].find([':', '@']).map_or(reference.len(), |at| name + at);
        Self { repository: &reference[..end], suffix: &reference[end..] }
    }

    pub fn tag(&self) -> &'a str {
        let tagged = self.suffix.strip_prefix(':').unwrap_or_default();
        tagged.split('@').next().unwrap_or_default()
    }

    pub fn version(&self) -> Option<Version> {
        Version::from_tag(self.tag())
    }

    /// Whether the tag has a suffix that no official image has, as in `v1.12.0-100` or `v1.33.4_fips.1`.
    pub fn is_custom_build(&self) -> bool {
        let Some((_, suffix)) = self.tag().split_once(['-', '_']) else { return false };
        let is_pre_release = ["alpha.", "beta.", "rc."].iter().any(|stage| suffix.starts_with(stage));
        // Kubernetes numbers its builds of etcd, as in `3.5.21-0`.
        let is_etcd_build = self.repository.ends_with("etcd") && suffix.parse::<u8>().is_ok();
        self.version().is_some() && !is_pre_release && !is_etcd_build
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_digests_are_not_tags() {
        for (reference, repository, tag) in [
            ("mirror:5000/etcd:3.5.21-0", "mirror:5000/etcd", "3.5.21-0"),
            ("mirror:5000/etcd", "mirror:5000/etcd", ""),
            ("etcd@sha256:ab", "etcd", ""),
            ("a/etcd:3.6.5@sha256:ab", "a/etcd", "3.6.5"),
        ] {
            let image = Image::parse(reference);
            assert_eq!((image.repository, image.tag()), (repository, tag));
        }
    }
}
