//go:build linux

// Package doctor checks whether this host can run Berth.
package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/deps"
	"github.com/berth/berth/appliance/internal/preflight"
	"github.com/berth/berth/appliance/internal/settings"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/components/volume/store"
	"github.com/berth/berth/netns"
)

const (
	minFreeDisk = 512 << 20
	minMemory   = 1 << 30
)

// Doctor needs no daemon, changes nothing and fetches nothing.
type Doctor struct {
	// Programs also names the state directory.
	Programs deps.Installer
}

// Run makes every check. Without a configuration file it checks the configuration that was last in force.
func (d Doctor) Run(ctx context.Context, configFile string) []api.Check {
	doc, err := settings.Load(configFile, d.Programs.State)
	cfg := doc.Config
	checks := []api.Check{api.NewCheck("configuration", "valid", err)}
	if err != nil {
		cfg = config.Default()
	}
	checks = append(checks, checkKernel(), checkMemory())
	if os.Geteuid() != 0 {
		checks = append(checks, api.NewCheck("root", "", errors.New("Berth needs root, and so do the checks of cgroups and the network: run this with sudo")))
	} else {
		_, errGroups := process.RootGroup()
		checks = append(checks,
			api.NewCheck("root", "yes", nil),
			api.NewCheck("cgroups", "cpu, memory and pids can be limited", errGroups),
			api.NewCheck("network", "namespaces, veth links and NAT work", netns.CheckKernel()),
			d.CheckFirewall(), d.checkState())
	}
	return append(checks, checkRange(cfg), d.CheckDisk(), checkVolumes(cfg), d.checkPostgres(ctx, cfg), d.checkKubernetes(cfg),
		d.checkDumbpipe(cfg), d.checkOpenBao(cfg), d.CheckKVM(cfg))
}

func checkKernel() api.Check {
	var name unix.Utsname
	err := unix.Uname(&name)
	release := unix.ByteSliceToString(name.Release[:])
	// A call that the kernel knows fails for its arguments.
	if errors.Is(unix.MountSetattr(-1, "", 0, &unix.MountAttr{}), unix.ENOSYS) {
		err = fmt.Errorf("Linux %s cannot confine a cluster's processes: boot 5.12 or later", release)
	}
	return api.NewCheck("kernel", "Linux "+release, err)
}

func checkMemory() api.Check {
	var host unix.Sysinfo_t
	err := unix.Sysinfo(&host)
	total := uint64(host.Totalram) * uint64(host.Unit) //nolint:unconvert // the field's type differs by architecture
	if err == nil && total < minMemory*9/10 {
		err = fmt.Errorf("%d MiB is too little for a cluster: give the machine at least 1 GiB", total>>20)
	}
	return api.NewCheck("memory", fmt.Sprintf("%d MiB", total>>20), err)
}

// CheckFirewall looks for another program's rules that drop forwarded packets.
func (Doctor) CheckFirewall() api.Check {
	dropping, err := netns.CheckFirewall()
	if len(dropping) > 0 {
		err = fmt.Errorf("the chain %s drops forwarded packets, so clusters cannot reach the internet: accept those to and from links named bt* there",
			strings.Join(dropping, " and "))
	}
	return api.NewCheck("firewall", "no other table drops forwarded packets", err)
}

func checkRange(cfg *config.Config) api.Check {
	host, err := netns.ReadHost()
	if !cfg.Network.Range.IsValid() {
		return api.NewCheck("range", "picked to avoid the host's networks", err)
	}
	if network, overlaps := host.Overlap(cfg.Network.Range.Prefix); overlaps {
		err = fmt.Errorf("network.range %s overlaps the host's network %s: choose another, or remove the setting", cfg.Network.Range, network)
	}
	return api.NewCheck("range", cfg.Network.Range.String(), err)
}

func (d Doctor) checkState() api.Check {
	stamp, err := d.Programs.State.Check()
	if errors.Is(err, fs.ErrNotExist) {
		return api.NewCheck("state", string(d.Programs.State)+" is new", nil)
	}
	return api.NewCheck("state", fmt.Sprintf("%s, appliance %s, format %d", d.Programs.State, stamp.Appliance, stamp.Format), err)
}

// fileSystem describes the one that dir is on, or would be made on.
func fileSystem(dir string) (stat unix.Statfs_t, err error) {
	for err = unix.Statfs(dir, &stat); err != nil && dir != filepath.Dir(dir); err = unix.Statfs(dir, &stat) {
		dir = filepath.Dir(dir)
	}
	return stat, err
}

// CheckDisk looks at the room under the state directory.
func (d Doctor) CheckDisk() api.Check {
	dir := string(d.Programs.State)
	stat, err := fileSystem(dir)
	free := stat.Bavail * uint64(stat.Bsize)
	switch {
	case err != nil:
	case stat.Flags&unix.ST_RDONLY != 0:
		err = fmt.Errorf("%s is on a read-only file system: name another directory with --state-dir", dir)
	case free < minFreeDisk:
		err = fmt.Errorf("only %d MiB are free under %s: make room, or delete a cluster", free>>20, dir)
	}
	return api.NewCheck("disk", fmt.Sprintf("%.1f GiB free", float64(free)/(1<<30)), err)
}

// checkVolumes passes on a host without mke2fs if the configuration allows no volume.
func checkVolumes(cfg *config.Config) api.Check {
	if cfg.Volumes.Limit == 0 {
		return api.NewCheck("volumes", "volumes.limit allows none", nil)
	}
	path, err := store.FindMke2fs()
	return api.NewCheck("volumes", path, cmp.Or(err, preflight.CheckVolumesDir(cfg)))
}

func (d Doctor) checkPostgres(ctx context.Context, cfg *config.Config) api.Check {
	if cfg.Postgres.URL != "" {
		server, err := postgres.Connect(ctx, cfg.Postgres.URL, 1)
		if err == nil {
			err = server.Close()
		}
		return api.NewCheck("postgres", "the external server answers", err)
	}
	found, err := d.Programs.FindPostgres(ctx, cfg)
	return api.NewCheck("postgres", fmt.Sprintf("%d in %s", found.Major, found.Dir), err)
}

// CheckKVM fails only if the lack of KVM keeps the configured bidder from selling.
func (d Doctor) CheckKVM(cfg *config.Config) api.Check {
	found, err := qemu.KnownAcceleration(d.Programs.Cache)
	switch bidder := cfg.Market.Bidder; {
	case err != nil || found.Accelerator == qemu.KVM:
		return api.NewCheck("accelerator", "KVM", err)
	case found.Accelerator == "":
		return api.NewCheck("accelerator", "/dev/kvm opens, and a bidder tests it when it starts", nil)
	case bidder != nil && !bidder.Sell.AllowEmulation:
		err = fmt.Errorf("KVM does not work (%s), so the bidder sells nothing: turn on hardware virtualisation, or set market.bidder.sell.allowEmulation", found.NoKVM)
	}
	return api.NewCheck("accelerator", fmt.Sprintf("software emulation, which is slow, because KVM does not work (%s)", found.NoKVM), err)
}

func (d Doctor) checkKubernetes(cfg *config.Config) api.Check {
	dir, err := d.Programs.Kubernetes(cfg).Find(cfg.Kubernetes.Version)
	detail := cfg.Kubernetes.Version + " in " + dir
	if err != nil {
		return api.NewCheck("kubernetes", "", err)
	}
	if stat, err := fileSystem(dir); err == nil && stat.Flags&unix.ST_NOEXEC != 0 {
		return api.NewCheck("kubernetes", "", fmt.Errorf("Kubernetes cannot run from %s, which is mounted noexec: set BERTH_CACHE_DIR to another directory", dir))
	}
	summed, err := programs.VerifySums(dir)
	if summed {
		detail += ", checksums match"
	}
	return api.NewCheck("kubernetes", detail, err)
}

// checkDumbpipe passes on a host without the program, unless the configuration has an iroh endpoint.
func (d Doctor) checkDumbpipe(cfg *config.Config) api.Check {
	path, err := d.Programs.Cache.FindDumbpipe(cfg.Market.Dumbpipe)
	if errors.Is(err, programs.ErrMissing) && !deps.NeedsDumbpipe(cfg) {
		return api.NewCheck("dumbpipe", "only a trade over iroh needs it, and fetches it; "+err.Error(), nil)
	}
	// Checksums beside a program that Berth did not fetch are somebody else's.
	if err == nil && strings.HasPrefix(path, string(d.Programs.Cache)) {
		_, err = programs.VerifySums(filepath.Dir(path))
	}
	return api.NewCheck("dumbpipe", path, err)
}

// checkOpenBao passes on a host without the program, unless the configuration names one.
func (d Doctor) checkOpenBao(cfg *config.Config) api.Check {
	path, err := d.Programs.Cache.FindOpenBao(cfg.Vault.Program)
	if errors.Is(err, programs.ErrMissing) {
		return api.NewCheck("openbao", "only a cluster with a vault needs it, and fetches it; "+err.Error(), nil)
	}
	return api.NewCheck("openbao", path, err)
}
