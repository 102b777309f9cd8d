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
