// Package config is Berth's one configuration schema, with its defaults, its checks and its reader.
//
// A configuration stands alone in a YAML or JSON file, or under "berth:" in a #cloud-config.
// The comments on its fields are the reference in docs/configuration.md, which `make generate` writes.
// The package is a portable leaf: it builds on every platform and imports little else of Berth's but api and kubeversion.
package config

import (
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/appliance/config/internal/userdata"
	"github.com/berth/berth/appliance/internal/kubeversion"
)

// Config is a whole configuration. Parse returns one with every default filled in.
type Config struct {
	// Listen is the control API's `HOST:PORT`. Unset, that is loopback on the first of `network.ports`, and `:7443` on the image. `serve
	// --listen` overrides it.
	Listen string `json:"listen,omitempty"`
	// PublicNames are names and IP addresses that certificates carry besides the host's own. The first goes into kubeconfigs.
	PublicNames []string `json:"publicNames,omitempty"`
	// Clusters are created if they are missing. One that exists is not changed, and one that is no longer listed is never deleted.
	Clusters []Cluster `json:"clusters,omitempty"`
	// Spares is how many control planes are started ahead of time, for new clusters to take over, from 0 to 16. `serve --spares` overrides it.
	Spares int `json:"spares"`
	// Kubernetes says which version new clusters get, and where its programs come from.
	Kubernetes Kubernetes `json:"kubernetes"`
	// Postgres describes the database server.
	Postgres Postgres `json:"postgres"`
	// Vault says where Berth keeps its secrets: sealed in PostgreSQL, or in OpenBao.
	Vault Vault `json:"vault,omitzero"`
	// Group makes the appliance one of several that share their clusters. See docs/daemon-reference.md#groups.
	Group Group `json:"group,omitzero"`
	// Network describes the clusters' side of the host's network.
	Network Network `json:"network,omitzero"`
	// Limits apply to each cluster's control plane: kube-apiserver, kube-controller-manager and kube-scheduler together.
	Limits Limits `json:"limits"`
	// Certificates is about the certificates that Berth renews by itself.
	Certificates Certificates `json:"certificates"`
	// Nodes says how clusters get worker nodes. A change does not reach what is rented already. See docs/node-reference.md.
	Nodes Nodes `json:"nodes"`
	// Volumes says where the clusters' volumes are kept, and how much of them each may have. See docs/volumes.md.
	Volumes Volumes `json:"volumes"`
	// Links says how this machine and its guests are reached through NAT, and which other machines it relays for. See docs/network-reference.md#links.
	Links Links `json:"links,omitzero"`
	// Market makes this machine a bidder, a requester or both. See docs/market.md.
	Market Market `json:"market,omitzero"`
	// SharedPort is one port for every cluster, every Ingress and the gateway. See docs/shared-port.md.
	SharedPort SharedPort `json:"sharedPort,omitzero"`
	// Gateway lets accounts serve themselves. It finds them and the bidders through the keys under `market`. See docs/gateway.md.
	Gateway *Gateway `json:"gateway,omitempty"`
	// Backups are up to 16 schedules of backups. See docs/clusters.md#schedule-backups.
	Backups []Backup `json:"backups,omitempty"`
	// DailyBackups are taken without a schedule. See docs/cluster-reference.md#daily-backups.
	DailyBackups DailyBackups `json:"dailyBackups"`
	// Restore is a backup that the image's first boot begins from. See docs/image.md#recover-from-a-dead-disk.
	Restore Restore `json:"restore,omitzero"`
	// DataDisk is the disk that the image keeps its data on. Unset, that is the rest of the boot disk. See docs/image-reference.md#disks.
	DataDisk Disk `json:"dataDisk,omitzero"`
	// MirrorDisk is a second disk, on which the image keeps a copy of all that is on the data's disk. See docs/image.md#mirror-the-data.
	MirrorDisk Disk `json:"mirrorDisk,omitzero"`
	// Install is a disk that the image copies itself and its seed to, and then boots from.
	Install Disk `json:"install,omitzero"`
	// EncryptData has the image encrypt its data partition when it makes one. It needs Secure Boot and a TPM 2.0. See docs/image.md#encrypt-the-data.
	EncryptData bool `json:"encryptData,omitempty"`
	// Watchdog can be `false`, for a board whose hardware watchdog restarts it without cause. The image then turns those off.
	Watchdog *bool `json:"watchdog,omitempty"`
	// UpdateKeys are the SSH public keys that may sign the image's updates. Unset, they are `ssh_authorized_keys`.
	UpdateKeys []string `json:"updateKeys,omitempty"`
	Machine
}

// Machine holds the settings that have cloud-init's names. In a cloud-config they stand beside "berth:",
// not under it. Only the image acts on them.
type Machine struct {
	// Hostname is the machine's name, which it also answers to as `NAME.local`. With a domain it sets `fqdn` too. Unset, it is the first
	// label of `fqdn`, or else meta-data's, or else `berth`.
	Hostname string `json:"hostname,omitempty"`
	// FQDN is the machine's name with a domain.
	FQDN string `json:"fqdn,omitempty"`
	// SSHAuthorizedKeys are the public keys that may run `ssh berth@HOST COMMAND`. Those under `users` and in meta-data are added. One
	// with an option that Berth cannot enforce, such as `from=` or `command=`, is left out with a warning; `restrict` and the `no-`
	// options are accepted and dropped.
	SSHAuthorizedKeys []string `json:"ssh_authorized_keys,omitempty"`
	// NTP says where the image gets the time. See docs/image-reference.md#clock.
	NTP NTP `json:"ntp,omitzero"`
}

// NTP says where the time comes from. With no server or pool, that is what DHCP announces, or else a public pool.
type NTP struct {
	// Enabled can be `false`, and then no server is asked. It is left out otherwise.
	Enabled *bool `json:"enabled,omitempty"`
	// Servers are tried in order, each as `HOST` or `HOST:PORT`. Without any, they are those from DHCP, or else `pool.ntp.org`.
	Servers []string `json:"servers,omitempty"`
	// Pools are more servers, which are tried afterwards.
	Pools []string `json:"pools,omitempty"`
}

// Off reports whether the machine must not ask any server for the time.
func (n NTP) Off() bool { return n.Enabled != nil && !*n.Enabled }

// Disk names a whole disk.
type Disk struct {
	// Device is a whole disk, such as `/dev/nvme0n1`.
	Device string `json:"device,omitempty"`
	// Wipe lets Berth erase that disk if it holds anything else.
	Wipe bool `json:"wipe,omitempty"`
}

// Cluster is a cluster that the configuration asks for.
type Cluster struct {
	// Name is required: 1 to 63 lowercase letters, digits and dashes.
	Name string `json:"name"`
	// Version is its Kubernetes version. Unset, that is `kubernetes.version`.
	Version string `json:"version,omitempty"`
	// Owner is the DID of the account that owns it. Unset, it is the operator's.
	Owner string `json:"owner,omitempty"`
	// SleepAfter is how long it may be idle before it sleeps, at least `1s`. Unset, it never does.
	SleepAfter Duration `json:"sleepAfter,omitzero"`
	// MinNodes is how many nodes it keeps without pods, up to 32.
	MinNodes int `json:"minNodes,omitempty"`
	// LocalNodes is how many nodes it has on this machine, up to 5. Its admin is then root here, so it cannot have an `owner`.
	LocalNodes int `json:"localNodes,omitempty"`
	// SleepWorkloads lets it sleep although it has Deployments or StatefulSets. See docs/previews.md#sleep.
	SleepWorkloads bool `json:"sleepWorkloads,omitempty"`
	// Manifests are applied when it is created. Each is YAML, or the absolute path of a file or of a directory of files.
	Manifests []string `json:"manifests,omitempty"`
	// Vault gives it an OpenBao server of its own. See docs/clusters.md#give-a-cluster-a-vault.
	Vault bool `json:"vault,omitempty"`
}

// IsPath tells a path among a cluster's manifests from YAML.
func IsPath(manifest string) bool {
	return strings.HasPrefix(manifest, "/") && !strings.Contains(manifest, "\n")
}

// Kubernetes says which Kubernetes new clusters get, and where its programs come from.
type Kubernetes struct {
	// Version is that of new clusters, from 1.33 to 1.37. A minor version such as `1.37` means its newest patch that this release knows or `paths` names.
	Version string `json:"version"`
	// Paths maps a version to a directory with its `kube-apiserver`, `kube-controller-manager` and `kube-scheduler`.
	Paths map[string]string `json:"paths,omitempty"`
	// ReleaseURL is the official release site, or a mirror of it.
	ReleaseURL string `json:"releaseURL"`
}

// Postgres describes the database server.
type Postgres struct {
	// URL names an external server, as `postgres://USER:PASSWORD@HOST/DATABASE`. Unset, Berth runs one itself.
	// Another host's TLS certificate is verified, unless the URL has an `sslmode`.
	URL string `json:"url,omitempty"`
	// Path is the directory with `initdb`, `pg_ctl` and `postgres`. Unset, that is the image's, the cache's or the host's.
	Path string `json:"path,omitempty"`
	// MaxConnections is how many connections all clusters hold together, from 2 to 10000.
	MaxConnections int `json:"maxConnections"`
	// ClusterConnections is the most that one cluster holds, at least 2.
	ClusterConnections int `json:"clusterConnections"`
}

// Vault says where secrets are kept: sealed in PostgreSQL, or in OpenBao when its address is set.
type Vault struct {
	// KeyFile holds the built-in vault's key. Unset, that is `vault.key` in the state directory.
	KeyFile string `json:"keyFile,omitempty"`
	// OpenBao keeps the secrets in place of the built-in vault, and so excludes `keyFile`.
	OpenBao OpenBao `json:"openbao,omitzero"`
	// Program is the path of `bao`, for clusters with a vault of their own. Unset, it is the one on the PATH.
	Program string `json:"program,omitempty"`
}

// OpenBao names a KV version 2 mount on an OpenBao server.
type OpenBao struct {
	// Address is the server's URL.
	Address string `json:"address,omitempty"`
	// TokenFile is required, and holds Berth's token.
	TokenFile string `json:"tokenFile,omitempty"`
	// CAFile holds the authority of the server's certificate. Unset, the system's are trusted.
	CAFile string `json:"caFile,omitempty"`
	// Mount is a KV version 2 mount. Unset, it is `secret`.
	Mount string `json:"mount,omitempty"`
}

// Network describes the clusters' side of the host's network.
type Network struct {
	// Range is a private IPv4 network of /16 to /28. Each cluster or guest takes a /28, and the last eighth is kept for guests. Unset, it
	// is the first free /16 from `10.100.0.0/16` on.
	Range Prefix `json:"range,omitzero"`
	// Ports are the TCP ports from which each cluster is allocated one. Unset, they are `20000-23999`, or a smaller range if another appliance on the host
	// has that.
	Ports PortRange `json:"ports,omitzero"`
	// Bind is the IP address that the clusters' API proxies listen on. Unset, they listen on every address.
	Bind string `json:"bind,omitempty"`
	// Allow lists IPv4 networks or addresses that the fence opens to every cluster and guest.
	Allow []Prefix `json:"allow,omitempty"`
}

// Limits apply to each cluster's control plane: kube-apiserver, kube-controller-manager and kube-scheduler together.
type Limits struct {
	// Memory is at least `512Mi`.
	Memory Bytes `json:"memory"`
	// CPUs is from 0.1 to 1024.
	CPUs float64 `json:"cpus"`
	// Processes is from 128 to 1048576. Threads count.
	Processes int `json:"processes"`
	// Storage is the size of its objects, at least `8Mi`. Its apiserver needs up to four times that of memory.
	Storage Bytes `json:"storage"`
	// WriteRate is how much it may write in a second, at least `64Ki`. It may use eight seconds' worth at once.
	WriteRate Bytes `json:"writeRate"`
	// StartTime is how long a cluster may be Initializing before Berth stops trying to start it, at least `3s`. Each step gets a third of it. Raise it on a
	// slow machine.
	StartTime Duration `json:"startTime"`
	// KeepFree is how much of the host's memory must stay free when a cluster starts or wakes. See docs/cluster-reference.md#starting.
	KeepFree Bytes `json:"keepFree"`
	// SaveMemory has clusters on upstream's programs take less memory and write more slowly, from their next start. It has no effect on the built-in Kubernetes.
	SaveMemory bool `json:"saveMemory,omitempty"`
}

// Certificates governs the leaf certificates that Berth renews by itself.
type Certificates struct {
	// Lifetime is at least `1m`.
	Lifetime Duration `json:"lifetime"`
}

// Default returns the configuration that an empty file gives.
func Default() *Config {
	return &Config{
		Spares:     1,
		Kubernetes: Kubernetes{Version: kubeversion.Default, ReleaseURL: "https://dl.k8s.io/release"},
		Postgres:   Postgres{MaxConnections: 200, ClusterConnections: 4},
		Limits: Limits{
			Memory: 2 << 30, CPUs: 2, Processes: 512, Storage: 256 << 20, WriteRate: 8 << 20, StartTime: Duration(3 * time.Minute), KeepFree: 64 << 20,
		},
		Certificates: Certificates{Lifetime: Duration(30 * 24 * time.Hour)},
		DailyBackups: DailyBackups{Keep: 3, Every: Duration(24 * time.Hour), DiskPercent: 10},
		Nodes:        defaultNodes(),
		Volumes:      Volumes{Limit: 100 << 30, Rate: 512 << 20},
	}
}

// Redacted returns a copy that is safe to print or log.
func (cfg *Config) Redacted() *Config {
	const hidden = "xxxxx"
	safe := *cfg
	safe.Market = cfg.Market.Redacted()
	safe.Clusters = slices.Clone(cfg.Clusters)
	for i, cluster := range safe.Clusters {
		safe.Clusters[i].Manifests = slices.Clone(cluster.Manifests)
		for j, manifest := range cluster.Manifests {
			if !IsPath(manifest) {
				safe.Clusters[i].Manifests[j] = hidden
			}
		}
	}
	safe.Nodes.Registries = maps.Clone(cfg.Nodes.Registries)
	for host, registry := range safe.Nodes.Registries {
		if registry.Password != "" {
			registry.Password = hidden
			safe.Nodes.Registries[host] = registry
		}
	}
	if cfg.Restore.From != "" && cfg.Restore.From != RestoreOverSSH {
		safe.Restore.From = userdata.Redact(cfg.Restore.From)
	}
	safe.Backups = slices.Clone(cfg.Backups)
	for i, backup := range safe.Backups {
		if backup.S3.SecretKey != "" {
			safe.Backups[i].S3.SecretKey = hidden
		}
	}
	if u, err := url.Parse(cfg.Postgres.URL); err == nil {
		query := u.Query()
		for _, key := range []string{"password", "sslpassword"} {
			if query.Has(key) {
				query.Set(key, hidden)
				u.RawQuery = query.Encode()
			}
		}
		safe.Postgres.URL = u.Redacted()
	}
	return &safe
}
