use std::fmt::{self, Display};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// A version of Kubernetes, etcd or CoreDNS. It is printed with a leading `v`, and parsed with or without one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version(semver::Version);

impl Version {
    pub fn kubernetes(minor: u64, patch: u64) -> Self {
        Self(semver::Version::new(1, minor, patch))
    }

    /// Parses an image tag, in which `_` stands for `+`.
    pub fn from_tag(tag: &str) -> Option<Self> {
        tag.replace('_', "+").parse().ok()
    }

    pub fn tag(&self) -> String {
        self.to_string().replace('+', "_")
    }

    pub fn major(&self) -> u64 {
        self.0.major
    }

    pub fn minor(&self) -> u64 {
        self.0.minor
    }

    pub fn patch(&self) -> u64 {
        self.0.patch
    }

    pub fn series(&self) -> (u64, u64) {
        (self.0.major, self.0.minor)
    }

    /// Returns major, minor and patch without any suffix. Semver would treat etcd's `3.5.21-0` as a pre-release, but it
    /// is a build of 3.5.21.
    pub fn numbers(&self) -> (u64, u64, u64) {
        (self.0.major, self.0.minor, self.0.patch)
    }

    /// Whether a component at this version must be upgraded or downgraded to reach `target`. A vendor's build suffix on
    /// the same major, minor and patch does not cause a downgrade.
    pub fn differs_from(&self, target: &Self) -> bool {
        self < target || self.numbers() > target.numbers()
    }

    pub fn pre_release(&self) -> &str {
        self.0.pre.as_str()
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let trimmed = text.trim();
        trimmed.strip_prefix(['v', 'V']).unwrap_or(trimmed).parse().map(Self).map_err(|_| {
            Error::invalid(format!("{text:?} is not a version such as v1.34.3")).hint("give all three numbers")
        })
    }
}

impl TryFrom<String> for Version {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("v{}", self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_v_is_optional() {
        assert_eq!("1.34.3".parse::<Version>().unwrap(), "v1.34.3\n".parse().unwrap());
        assert!("1.34".parse::<Version>().is_err());
    }

    #[test]
    fn build_metadata_survives_an_image_tag() {
        let version: Version = "v1.34.3+fips.1".parse().unwrap();
        assert_eq!(version.tag(), "v1.34.3_fips.1");
        assert_eq!(Version::from_tag(&version.tag()), Some(version));
    }
}
