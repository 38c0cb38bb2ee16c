// Package config is Berth's one configuration schema, with its defaults, its checks and its reader.
//
// A configuration stands alone in a YAML or JSON file, or under "berth:" in a #cloud-config.
// The package is a portable leaf: it builds on every platform and imports nothing else of Berth's but api.
package config

import (
	"net/url"
	"time"
)

// Config is a whole configuration. Parse returns one with every default filled in.
type Config struct {
	// Listen is the control API's address. Empty means loopback, on the first port of Network.Ports.
	Listen string `json:"listen,omitempty"`
	// PublicNames are the names and addresses that the fronts' certificates carry. The first goes into kubeconfigs.
	PublicNames []string `json:"publicNames,omitempty"`
	// Clusters are created if they do not exist. One that is no longer listed is left alone.
	Clusters []Cluster `json:"clusters,omitempty"`
	// Spares is how many unowned clusters are kept running for new ones to claim, while memory allows.
	Spares       int          `json:"spares"`
	Kubernetes   Kubernetes   `json:"kubernetes"`
	Postgres     Postgres     `json:"postgres"`
	Vault        Vault        `json:"vault,omitzero"`
	Group        Group        `json:"group,omitzero"`
	Network      Network      `json:"network,omitzero"`
	Limits       Limits       `json:"limits"`
	Certificates Certificates `json:"certificates"`
	Nodes        Nodes        `json:"nodes"`
	Links        Links        `json:"links,omitzero"`
	Market       Market       `json:"market,omitzero"`
	SharedPort   SharedPort   `json:"sharedPort,omitzero"`
	Gateway      *Gateway     `json:"gateway,omitempty"`
	Backups      []Backup     `json:"backups,omitempty"`
	// DataDisk is the disk that the image keeps its data on. Unset, that is the rest of the disk that it booted from.
	DataDisk Disk `json:"dataDisk,omitzero"`
	// Install is a disk that the image copies itself to.
	Install Disk `json:"install,omitzero"`
	// EncryptData has the image encrypt a new data partition, with a key that is sealed to the TPM.
	EncryptData bool `json:"encryptData,omitempty"`
	// UpdateKeys are the SSH public keys that may sign the image's updates. Unset, they are SSHAuthorizedKeys.
	UpdateKeys []string `json:"updateKeys,omitempty"`
	Machine
}

// Machine holds the settings that have cloud-init's names. In a cloud-config they stand beside "berth:",
// not under it. Only the image acts on them.
type Machine struct {
	// Hostname is one label, without a domain.
	Hostname string `json:"hostname,omitempty"`
	FQDN     string `json:"fqdn,omitempty"`
	// SSHAuthorizedKeys may run Berth's command line. Each is a checked line of authorized_keys without options.
	SSHAuthorizedKeys []string `json:"ssh_authorized_keys,omitempty"`
	NTP               NTP      `json:"ntp,omitzero"`
}

// NTP says where the time comes from. With no server or pool, that is what DHCP announces, or else a public pool.
type NTP struct {
	// Enabled is nil unless it is false.
	Enabled *bool    `json:"enabled,omitempty"`
	Servers []string `json:"servers,omitempty"`
	Pools   []string `json:"pools,omitempty"`
}

// Off reports whether the machine must not ask any server for the time.
func (n NTP) Off() bool { return n.Enabled != nil && !*n.Enabled }

// Disk names a whole disk.
type Disk struct {
	// Device is a path under /dev.
	Device string `json:"device,omitempty"`
	// Wipe allows Berth to erase a disk that holds something else.
	Wipe bool `json:"wipe,omitempty"`
}

// Cluster is a cluster that the configuration asks for.
type Cluster struct {
	Name       string   `json:"name"`
	Version    string   `json:"version,omitempty"`
	Owner      string   `json:"owner,omitempty"`
	SleepAfter Duration `json:"sleepAfter,omitzero"`
	MinNodes   int      `json:"minNodes,omitempty"`
	Vault      bool     `json:"vault,omitempty"`
}

// Kubernetes says which Kubernetes new clusters get, and where its programs come from.
type Kubernetes struct {
	Version string `json:"version"`
	// Paths maps a version to a directory that holds its programs.
	Paths map[string]string `json:"paths,omitempty"`
	// ReleaseURL is the official release site, or a mirror of it.
	ReleaseURL string `json:"releaseURL"`
}

// Postgres describes the database server.
type Postgres struct {
	// URL names an external server, which replaces the embedded one.
	URL string `json:"url,omitempty"`
	// Path is the directory that holds initdb, pg_ctl and postgres.
	Path string `json:"path,omitempty"`
	// MaxConnections is shared by all clusters.
	MaxConnections int `json:"maxConnections"`
	// ClusterConnections is the most that one cluster holds.
	ClusterConnections int `json:"clusterConnections"`
}

// Vault says where secrets are kept: sealed in PostgreSQL, or in OpenBao when its address is set.
type Vault struct {
	// KeyFile holds the built-in vault's key. Empty means a file in the state directory.
	KeyFile string  `json:"keyFile,omitempty"`
	OpenBao OpenBao `json:"openbao,omitzero"`
	// Program is the path of bao, for clusters with a vault of their own. Empty means the one on the PATH.
	Program string `json:"program,omitempty"`
}

// OpenBao names a KV version 2 mount on an OpenBao server.
type OpenBao struct {
	Address   string `json:"address,omitempty"`
	TokenFile string `json:"tokenFile,omitempty"`
	CAFile    string `json:"caFile,omitempty"`
	Mount     string `json:"mount,omitempty"`
}

// Network describes the clusters' side of the host's network.
type Network struct {
	// Range is cut into the clusters' subnets. Unset, Berth picks one that the host does not use.
	Range Prefix `json:"range,omitzero"`
	// Ports are leased to the fronts. Unset, Berth picks a range that no other appliance on the host has.
	Ports PortRange `json:"ports,omitzero"`
	// Bind is the address that the fronts listen on. Empty means every address.
	Bind string `json:"bind,omitempty"`
	// Allow lists destinations that the fence opens to every cluster.
	Allow []Prefix `json:"allow,omitempty"`
}

// Limits bound one cluster's members together.
type Limits struct {
	Memory    Bytes   `json:"memory"`
	CPUs      float64 `json:"cpus"`
	Processes int     `json:"processes"`
	// StartTime is how long a cluster may be Initializing before it is parked. Each step gets a third of it.
	StartTime Duration `json:"startTime"`
	// KeepFree is memory of the host's that no start or wake may count on.
	KeepFree Bytes `json:"keepFree"`
	// SaveMemory has members that start from now on collect their garbage often, at a cost in speed.
	SaveMemory bool `json:"saveMemory,omitempty"`
}

// Certificates governs the leaf certificates that Berth renews by itself.
type Certificates struct {
	Lifetime Duration `json:"lifetime"`
}

// Default returns the configuration that an empty file gives.
func Default() *Config {
	return &Config{
		Spares:       1,
		Kubernetes:   Kubernetes{Version: "1.34.3", ReleaseURL: "https://dl.k8s.io/release"},
		Postgres:     Postgres{MaxConnections: 200, ClusterConnections: 4},
		Limits:       Limits{Memory: 2 << 30, CPUs: 2, Processes: 512, StartTime: Duration(3 * time.Minute), KeepFree: 64 << 20},
		Certificates: Certificates{Lifetime: Duration(30 * 24 * time.Hour)},
		Nodes:        defaultNodes(),
	}
}

// Redacted returns a copy that is safe to print or log.
func (cfg *Config) Redacted() *Config {
	safe := *cfg
	safe.Market = cfg.Market.Redacted()
	safe.Backups = redactedBackups(cfg.Backups)
	if u, err := url.Parse(cfg.Postgres.URL); err == nil {
		query := u.Query()
		for _, key := range []string{"password", "sslpassword"} {
			if query.Has(key) {
				query.Set(key, "xxxxx")
				u.RawQuery = query.Encode()
			}
		}
		safe.Postgres.URL = u.Redacted()
	}
	return &safe
}
