//! The `bundle` command: packs release binaries into a tarball for offline use, and lists the images to mirror.

use std::collections::BTreeSet;

use super::args::Bundle;
use crate::assets::{self, bundle};
use crate::error::Result;
use crate::kubeadm::cluster_config::ClusterConfig;
use crate::kubeadm::release::Release;
use crate::model::{BINARIES, Component};
use crate::report::{self, Task};

pub async fn run(args: Bundle) -> Result<()> {
    let releases =
        args.versions.iter().collect::<BTreeSet<_>>().into_iter().map(Release::target).collect::<Result<Vec<_>>>()?;
    let (source, cache) = (args.source.open()?, args.source.cache());
    let (mut files, mut images, defaults) =
        (Vec::new(), BTreeSet::new(), ClusterConfig::default().without_customisations());
    for release in &releases {
        for path in args
            .arch
            .iter()
            .flat_map(|arch| BINARIES.map(|binary| assets::release_path(&release.version, arch, binary)))
        {
            let asset = Task::run(format!("fetch {path}"), async |_| source.fetch(&path, &cache).await).await?;
            files.push((path, asset));
        }
        images.extend(Component::KUBERNETES.map(|component| defaults.image(component, release)));
        images.insert(defaults.kubernetes_image("kube-proxy", &release.version));
        if release.is_in_tables() {
            images.insert(defaults.image(Component::Etcd, release));
            images.extend([defaults.coredns_image(release), defaults.pause_image(release)]);
        } else {
            let version = &release.version;
            report::warn(format!(
                "etcd, CoreDNS and pause are not listed for {version}; see its `kubeadm config images list`"
            ));
        }
    }
    let newest = args.versions.iter().max().map(ToString::to_string).unwrap_or_default();
    let file = args.file.unwrap_or_else(|| format!("kubernetes-{newest}.tar.gz").into());
    Task::run(format!("write {}", file.display()), async |_| bundle::pack(&files, &file)).await?;
    report::note("Mirror these images to your registry:");
    images.iter().for_each(report::result);
    Ok(())
}
