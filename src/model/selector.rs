//! Matches label selectors that are held as JSON, as those of admission webhooks are in a capture.

use serde_json::Value;

use super::json::JsonExt;

fn labels_of(selector: &Value) -> impl Iterator<Item = (&String, &Value)> {
    selector["matchLabels"].as_object().into_iter().flatten()
}

/// An empty or absent selector matches everything.
pub fn matches(selector: &Value, labels: &Value) -> bool {
    let holds = |expression: &Value| {
        let label = &labels[expression.text("/key")];
        match expression.text("/operator") {
            "In" => expression.items("/values").contains(label),
            "NotIn" => !expression.items("/values").contains(label),
            "Exists" => !label.is_null(),
            _ => label.is_null(),
        }
    };
    labels_of(selector).all(|(key, value)| labels[key] == *value)
        && selector.items("/matchExpressions").iter().all(holds)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_term_must_hold() {
        let selector = json!({"matchLabels": {"a": "1"}, "matchExpressions": [
            {"key": "b", "operator": "NotIn", "values": ["x", "y"]}, {"key": "c", "operator": "DoesNotExist"},
        ]});
        let verdicts = [json!({"a": "1"}), json!({"a": "1", "b": "y"}), json!({"a": "1", "c": ""}), json!(null)];
        assert_eq!(verdicts.map(|labels| matches(&selector, &labels)), [true, false, false, false]);
    }
}
