package kube

import (
	"fmt"
	"net/netip"
	"path/filepath"

	"k8s.io/apimachinery/pkg/util/version"
)

// Worker is what the programs of one node are configured from. Its paths and names hold no character that needs escaping
// beyond what %q does.
type Worker struct {
	Name, ProviderID string
	Range            netip.Prefix
	DNS              string
	// Run has the configuration and sockets, and Data what outlasts a boot.
	Run, Data string
	// ResolvConf is the machine's own, for pods that ask for it.
	ResolvConf string
	ProxyMode  ProxyMode
	// Local is true of a node on the appliance, which shares its images' layers with the others there.
	Local        bool
	FeatureGates map[string]bool
}

// ProxyMode is how kube-proxy writes the rules of Services.
type ProxyMode string

// The nftables mode needs a kernel with NFT_NUMGEN.
const (
	ProxyNFTables ProxyMode = "nftables"
	ProxyIPTables ProxyMode = "iptables"
)

// PauseImage holds each pod's namespaces. The node's runtime carries it.
const PauseImage = "berth.internal/pause:1"

// The files of a worker, under Run. The agent writes the certificates, and Files has the rest.
const (
	WorkerClientFile     = "client.pem"
	WorkerServerFile     = "server.pem"
	WorkerClientCAFile   = "client-ca.crt"
	WorkerKubeconfigFile = "kubeconfig"
	WorkerCNIDir         = "cni"
	WorkerPluginsDir     = "cni-plugins"
	WorkerMirrorsDir     = "mirrors"
	WorkerSocket         = "containerd.sock"
)

// ProxyMetricsAddress is where kube-proxy says whether its rules are in place.
const ProxyMetricsAddress = "127.0.0.1:10249"

// Path returns the place of one of the worker's files.
func (w Worker) Path(name string) string { return filepath.Join(w.Run, name) }

// Address returns the node's own, which the other nodes reach through the mesh.
func (w Worker) Address() netip.Addr { return w.Range.Addr().Next() }

// Files returns the configuration files by name.
func (w Worker) Files() map[string][]byte {
	return map[string][]byte{"containerd.toml": w.containerd(), "kubelet.yaml": w.kubelet(), "kube-proxy.yaml": w.proxy()}
}

// ContainerdArgs returns containerd's arguments.
func (w Worker) ContainerdArgs() []string { return []string{"--config=" + w.Path("containerd.toml")} }

// KubeletArgs returns the arguments for the kubelet of a version.
func (w Worker) KubeletArgs(release string) []string {
	args := []string{
		"--config=" + w.Path("kubelet.yaml"), "--kubeconfig=" + w.Path(WorkerKubeconfigFile),
		"--hostname-override=" + w.Name, "--node-ip=" + w.Address().String(),
	}
	if len(w.FeatureGates) > 0 {
		args = append(args, "--feature-gates="+switches(w.FeatureGates))
	}
	// Without containerd's socket, the metrics of cAdvisor name no pod. Kubernetes 1.37 has dropped this flag.
	if parsed, err := version.ParseGeneric(release); err == nil && parsed.LessThan(version.MajorMinor(1, 37)) {
		args = append(args, "--containerd="+w.Path(WorkerSocket))
	}
	return args
}

// KubeletEnv gives containerd's socket to the kubelet that Berth builds, in place of the flag that earlier versions have.
func (w Worker) KubeletEnv() []string { return []string{"CONTAINERD_ADDRESS=" + w.Path(WorkerSocket)} }

// ProxyArgs returns kube-proxy's arguments.
func (w Worker) ProxyArgs() []string { return []string{"--config=" + w.Path("kube-proxy.yaml")} }

// containerd keeps to directories of its own, so that a machine's Docker is left alone. Version 2 of the configuration
// suits both containerd 2 and the 1.7 of a runtime from an earlier release, which alone has the plugins that are disabled.
func (w Worker) containerd() []byte {
	return fmt.Appendf(nil, `version = 2
root = %q
state = %q
oom_score = -999
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.internal.v1.tracing", "io.containerd.tracing.processor.v1.otlp",
  "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.blockfile", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs",
]
[grpc]
address = %q
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
# Where containerd may not lower its own score, as in a container, no pod could start otherwise.
restrict_oom_score_adj = true
enable_unprivileged_ports = true
enable_unprivileged_icmp = true
# Otherwise a power cut soon after a pull leaves an image whose files are empty.
image_pull_with_sync_fs = true
[plugins."io.containerd.grpc.v1.cri".containerd]
discard_unpacked_layers = %t
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = %q
conf_dir = %q
# That saves each pod the start of a plugin.
use_internal_loopback = true
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = %q
`, filepath.Join(w.Data, "containerd"), w.Path("containerd"), w.Path(WorkerSocket), PauseImage, w.Local,
		w.Path(WorkerPluginsDir), w.Path(WorkerCNIDir), w.Path(WorkerMirrorsDir))
}

// nodeReserve is the memory, in MiB, that a node keeps from its pods.
const nodeReserve = 256

func (w Worker) kubelet() []byte {
	return fmt.Appendf(nil, `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: %q
port: %d
tlsCertFile: %q
tlsPrivateKeyFile: %[3]q
authentication: {x509: {clientCAFile: %q}}
containerRuntimeEndpoint: %q
providerID: %q
clusterDomain: cluster.local
clusterDNS: [%q]
resolvConf: %q
kubeReserved: {memory: %dMi}
# The kubelet's own 15%% would evict pods from a large disk that has tens of gigabytes free.
evictionHard: {memory.available: 100Mi, nodefs.available: 5%%, nodefs.inodesFree: 5%%, imagefs.available: 5%%, imagefs.inodesFree: 5%%}
volumePluginDir: %q
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
serializeImagePulls: false
`, w.Address(), kubeletPort, w.Path(WorkerServerFile), w.Path(WorkerClientCAFile), "unix://"+w.Path(WorkerSocket), w.ProviderID, w.DNS, w.ResolvConf,
		nodeReserve, filepath.Join(w.Data, "flexvolume"))
}

// proxy leaves the size of the conntrack table alone: it belongs to the whole machine. So does route_localnet, which the
// iptables mode would turn on for node ports on 127.0.0.1.
func (w Worker) proxy() []byte {
	return fmt.Appendf(nil, `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: %q}
hostnameOverride: %q
mode: %s
clusterCIDR: %q
nodePortAddresses: [0.0.0.0/0]
healthzBindAddress: 127.0.0.1:10256
metricsBindAddress: %q
conntrack: {maxPerCore: 0}
iptables: {localhostNodePorts: false}
`, w.Path(WorkerKubeconfigFile), w.Name, w.ProxyMode, PodRange, ProxyMetricsAddress)
}
