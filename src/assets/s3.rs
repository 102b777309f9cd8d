//! An S3-compatible store. Credentials come only from environment variables, never from the instance metadata service.

use std::time::Duration;

use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};

use crate::error::{Error, Result};

pub struct Store {
    bucket: Bucket,
    prefix: String,
    credentials: Credentials,
}

impl Store {
    pub fn from_environment(location: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let first =
            |names: &[&str]| names.iter().find_map(|name| variable(name).filter(|value| !value.trim().is_empty()));
        let (name, prefix) = location.split_once('/').unwrap_or((location, ""));
        // The access key and its secret must have the same prefix: `S3_` and `AWS_` variables are never mixed.
        let pair = |family: &str| {
            first(&[&format!("{family}_ACCESS_KEY_ID")]).zip(first(&[&format!("{family}_SECRET_ACCESS_KEY")]))
        };
        let credentials = match (pair("S3"), pair("AWS"), first(&["AWS_SESSION_TOKEN"])) {
            (Some((key, secret)), ..) | (None, Some((key, secret)), None) => Credentials::new(key, secret),
            (None, Some((key, secret)), Some(token)) => Credentials::new_with_token(key, secret, token),
            (None, None, _) => {
                return Err(Error::invalid(format!("there are no credentials for s3://{name}")).hint(
                    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or S3_ACCESS_KEY_ID and S3_SECRET_ACCESS_KEY",
                ));
            }
        };
        std::iter::once(credentials.secret()).chain(credentials.token()).for_each(crate::redact::remember_secret);
        let region = first(&["S3_REGION", "AWS_REGION", "AWS_DEFAULT_REGION"]).unwrap_or_else(|| "us-east-1".into());
        let (endpoint, style) = match first(&["S3_ENDPOINT", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]) {
            Some(endpoint) if endpoint.contains("://") => (endpoint, UrlStyle::Path),
            Some(host) => (format!("https://{host}"), UrlStyle::Path),
            None => (
                format!("https://s3.{region}.amazonaws.com"),
                if name.contains('.') { UrlStyle::Path } else { UrlStyle::VirtualHost },
            ),
        };
        let bucket = format!("{}/", endpoint.trim_end_matches('/'))
            .parse()
            .ok()
            .and_then(|url| Bucket::new(url, style, name.to_owned(), region).ok());
        let bucket = bucket.filter(|_| !name.is_empty()).ok_or_else(|| {
            Error::invalid(format!("cannot build a URL from s3://{name} and its endpoint"))
                .hint("check S3_ENDPOINT or AWS_ENDPOINT_URL")
        })?;
        Ok(Self { bucket, prefix: prefix.trim_matches('/').to_owned(), credentials })
    }

    /// Returns a presigned URL for an object. It grants access, so it must never be printed or logged.
    pub fn signed_url(&self, path: &str) -> String {
        let key = format!("{}/{path}", self.prefix);
        self.bucket
            .get_object(Some(&self.credentials), key.trim_start_matches('/'))
            .sign(Duration::from_secs(900))
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(variables: &[(&str, &str)]) -> Result<Store> {
        Store::from_environment("files/k8s/", &|name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn an_empty_variable_is_unset() {
        let aws =
            [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "key"), ("AWS_ENDPOINT_URL", "http://store:9000")];
        let url =
            store(&[&[("S3_ENDPOINT", ""), ("S3_ACCESS_KEY_ID", "")], &aws[..]].concat()).unwrap().signed_url("a");
        assert!(url.starts_with("http://store:9000/files/k8s/a?") && url.contains("Credential=id%2F"), "{url}");
        assert!(
            store(&[("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "")])
                .err()
                .unwrap()
                .cause
                .contains("no credentials")
        );
    }
}
