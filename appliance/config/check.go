package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/crypto/ssh"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config/internal/yamltree"
	"github.com/berth/berth/appliance/internal/kubeversion"
)

// A checker keeps the first fault that it is shown, with the place where the decoder read that setting.
type checker struct {
	decoder *yamltree.Decoder
	fault   error
}

func (c *checker) add(path string, err error) {
	if c.fault == nil && err != nil {
		c.fault = c.decoder.Fault(path, err)
	}
}

func (c *checker) require(ok bool, path, format string, args ...any) {
	if !ok {
		c.add(path, fmt.Errorf(format, args...))
	}
}

func (c *checker) absolute(setting, value string) {
	c.require(value == "" || path.IsAbs(value), setting, "%q is not an absolute path: start it with /", value)
}

func (c *checker) webURL(setting, value string) {
	u, err := url.Parse(value)
	c.require(err == nil && (u.Scheme == "https" || u.Scheme == "http") && u.Host != "" && u.User == nil,
		setting, "expected an http or https URL without a user name or password")
}

func (c *checker) version(setting string, value *string, parse func(string) (string, error)) {
	var err error
	*value, err = parse(*value)
	c.add(setting, err)
}

// check returns the first fault in cfg, and brings values with several spellings to one.
func (cfg *Config) check(decoder *yamltree.Decoder) error {
	c := checker{decoder: decoder}
	if cfg.Listen != "" {
		c.add("listen", CheckListen(cfg.Listen))
	}
	for i, name := range cfg.PublicNames {
		cfg.PublicNames[i] = strings.TrimSuffix(strings.ToLower(name), ".")
		c.require(net.ParseIP(name) != nil || len(validation.IsDNS1123Subdomain(cfg.PublicNames[i])) == 0,
			fmt.Sprintf("publicNames[%d]", i), "%q is not a host name or an IP address: leave out any scheme and port", name)
	}
	c.clusters(cfg.Clusters)
	c.add("spares", CheckSpares(cfg.Spares))
	c.kubernetes(&cfg.Kubernetes)
	c.postgres(cfg.Postgres)
	c.vault(&cfg.Vault)
	c.group(&cfg.Group, cfg.Postgres)
	c.network(cfg.Network)
	c.nodes(&cfg.Nodes)
	c.backups(cfg.Backups)
	c.recovery(cfg.DailyBackups, cfg.Restore)
	c.links(&cfg.Links)
	c.market(&cfg.Market, cfg.Links)
	c.sharedPort(&cfg.SharedPort, cfg.Links)
	if cfg.Gateway != nil {
		c.gateway(cfg.Gateway, cfg.SharedPort)
	}
	c.volumes(cfg.Volumes)
	c.require(cfg.Limits.Memory >= 512<<20, "limits.memory", "a control plane needs at least 512Mi")
	c.require(cfg.Limits.CPUs >= 0.1 && cfg.Limits.CPUs <= 1024, "limits.cpus", "expected 0.1 to 1024")
	c.require(cfg.Limits.Processes >= 128 && cfg.Limits.Processes <= 1<<20, "limits.processes", "expected 128 to 1048576; threads count too")
	c.require(cfg.Limits.Storage >= 8<<20, "limits.storage", "expected at least 8Mi")
	c.require(cfg.Limits.WriteRate >= 64<<10 && cfg.Limits.WriteRate <= 1<<40, "limits.writeRate", "expected 64Ki to 1Ti")
	c.require(time.Duration(cfg.Limits.StartTime) >= 3*time.Second, "limits.startTime", "expected at least 3s")
	c.require(time.Duration(cfg.Certificates.Lifetime) >= time.Minute, "certificates.lifetime", "expected at least 1m")
	c.disk("dataDisk", cfg.DataDisk)
	c.disk("mirrorDisk", cfg.MirrorDisk)
	c.require(cfg.MirrorDisk.Device == "" || cfg.MirrorDisk.Device != cfg.DataDisk.Device && cfg.MirrorDisk.Device != cfg.Install.Device, "mirrorDisk.device",
		"name another disk than dataDisk or install does")
	c.disk("install", cfg.Install)
	c.updateKeys(cfg.UpdateKeys)
	return c.fault
}

func (c *checker) disk(setting string, d Disk) {
	c.require(d == Disk{} || strings.HasPrefix(d.Device, "/dev/") && path.Clean(d.Device) == d.Device, setting+".device",
		"name a whole disk, such as /dev/nvme0n1")
}

// updateKeys never quotes a line, which may be a private key.
func (c *checker) updateKeys(keys []string) {
	for i := range keys {
		keys[i] = strings.TrimSpace(keys[i])
		_, _, options, _, err := ssh.ParseAuthorizedKey([]byte(keys[i]))
		c.require(err == nil && len(options) == 0 && !strings.Contains(keys[i], "\n"), fmt.Sprintf("updateKeys[%d]", i),
			"this is not an SSH public key: give the whole line of one .pub file, like ssh-ed25519 AAAA... you@host")
	}
}

// CheckSpares returns an error unless that many can be kept.
func CheckSpares(count int) error {
	if count < 0 || count > 16 {
		return errors.New("expected 0 to 16")
	}
	return nil
}

// CheckListen returns an error unless address has the form HOST:PORT.
func CheckListen(address string) error {
	_, port, err := net.SplitHostPort(address)
	if _, portErr := strconv.ParseUint(port, 10, 16); errors.Join(err, portErr) != nil {
		return fmt.Errorf("%q is not an address to listen on: write it like 127.0.0.1:7443, or :7443 for every address", address)
	}
	return nil
}

func (c *checker) clusters(clusters []Cluster) {
	seen := map[[2]string]bool{}
	for i := range clusters {
		cluster, at := &clusters[i], fmt.Sprintf("clusters[%d].", i)
		c.add(at+"name", api.CheckName(cluster.Name))
		if cluster.Version != "" {
			c.version(at+"version", &cluster.Version, api.ParseWantedVersion)
		}
		if cluster.Owner != "" {
			c.add(at+"owner", api.CheckDID(cluster.Owner))
		}
		c.require(cluster.SleepAfter == 0 || time.Duration(cluster.SleepAfter) >= time.Second, at+"sleepAfter", "expected at least 1s")
		c.require(cluster.MinNodes >= 0 && cluster.MinNodes <= MaxNodes, at+"minNodes", "expected 0 to %d", MaxNodes)
		c.require(cluster.LocalNodes >= 0 && cluster.LocalNodes <= api.MaxLocalNodes, at+"localNodes", "expected 0 to %d", api.MaxLocalNodes)
		c.require(cluster.LocalNodes == 0 || cluster.Owner == "", at+"localNodes", "its owner would be root on this machine: remove localNodes or owner")
		key := [2]string{cluster.Owner, cluster.Name}
		c.require(!seen[key], at+"name", "%q is listed twice", cluster.Name)
		seen[key] = true
	}
}

func (c *checker) kubernetes(k *Kubernetes) {
	c.version("kubernetes.version", &k.Version, api.ParseWantedVersion)
	c.webURL("kubernetes.releaseURL", k.ReleaseURL)
	for _, written := range slices.Sorted(maps.Keys(k.Paths)) {
		version, dir := written, k.Paths[written]
		c.version("kubernetes.paths."+written, &version, api.ParseVersion)
		c.require(dir != "", "kubernetes.paths."+written, "expected a directory")
		c.absolute("kubernetes.paths."+written, dir)
		delete(k.Paths, written)
		k.Paths[version] = dir
	}
	var err error
	k.Version, err = kubeversion.Resolve(k.Version, slices.Collect(maps.Keys(k.Paths))...)
	c.add("kubernetes.version", err)
}

func (c *checker) postgres(p Postgres) {
	if p.URL != "" {
		// The value stays out of the message: it may hold a password.
		u, err := url.Parse(p.URL)
		c.require(err == nil && (u.Scheme == "postgres" || u.Scheme == "postgresql"), "postgres.url",
			"expected a URL like postgres://USER:PASSWORD@HOST/DATABASE, with special characters percent-encoded")
	}
	c.absolute("postgres.path", p.Path)
	c.require(p.MaxConnections >= 2 && p.MaxConnections <= 10000, "postgres.maxConnections", "expected 2 to 10000")
	c.require(p.ClusterConnections >= 2 && p.ClusterConnections <= p.MaxConnections, "postgres.clusterConnections",
		"expected 2 to %d, which is postgres.maxConnections", p.MaxConnections)
}

func (c *checker) vault(v *Vault) {
	c.absolute("vault.keyFile", v.KeyFile)
	c.absolute("vault.program", v.Program)
	if v.OpenBao == (OpenBao{}) {
		return
	}
	c.require(v.KeyFile == "", "vault.keyFile", "this is the built-in vault's key: remove it, or remove vault.openbao")
	c.webURL("vault.openbao.address", v.OpenBao.Address)
	c.require(v.OpenBao.TokenFile != "", "vault.openbao.tokenFile", "name a file that holds Berth's token")
	c.absolute("vault.openbao.tokenFile", v.OpenBao.TokenFile)
	c.absolute("vault.openbao.caFile", v.OpenBao.CAFile)
	v.OpenBao.Mount = cmp.Or(v.OpenBao.Mount, "secret")
}

func (c *checker) network(n Network) {
	if n.Range.IsValid() {
		c.require(n.Range.Bits() >= 16 && n.Range.Bits() <= 28, "network.range", "expected a size from /16 to /28; each cluster takes a /28")
		shared := netip.MustParsePrefix("100.64.0.0/10")
		c.require(n.Range.Addr().IsPrivate() || shared.Contains(n.Range.Addr()), "network.range",
			"%s is not private: take a part of 10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16 or %s", n.Range, shared)
	}
	c.require(n.Bind == "" || net.ParseIP(n.Bind) != nil, "network.bind", "%q is not an IP address", n.Bind)
	for i, prefix := range n.Allow {
		c.require(prefix.IsValid(), fmt.Sprintf("network.allow[%d]", i), "expected an IPv4 network")
	}
}
