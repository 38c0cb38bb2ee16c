//go:build linux

package daemon

import (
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
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/qemu"
	"github.com/berth/berth/netns"
)

const (
	minFreeDisk = 512 << 20
	minMemory   = 1 << 30
)

// Doctor looks at whether this host can run Berth. It needs no daemon, changes nothing and fetches nothing.
func Doctor(ctx context.Context, o Options) []api.Check {
	cfg, err := o.loadConfig()
	checks := []api.Check{check("configuration", "valid", err)}
	if err != nil {
		cfg = config.Default()
	}
	checks = append(checks, checkKernel(), checkMemory())
	if os.Geteuid() != 0 {
		checks = append(checks, check("root", "", errors.New("Berth needs root, and so do the checks of cgroups and the network: run this with sudo")))
	} else {
		_, errGroups := process.RootGroup()
		checks = append(checks,
			check("root", "yes", nil),
			check("cgroups", "cpu, memory and pids can be limited", errGroups),
			check("network", "namespaces, veth links and NAT work", netns.CheckKernel()),
			checkFirewall(), o.checkState())
	}
	return append(checks, checkRange(cfg), checkDisk(o.StateDir), o.checkPostgres(ctx, cfg), o.checkKubernetes(cfg), checkOpenBao(cfg), o.checkKVM(cfg))
}

func checkKernel() api.Check {
	var name unix.Utsname
	err := unix.Uname(&name)
	release := unix.ByteSliceToString(name.Release[:])
	// A call that the kernel knows fails for its arguments.
	if errors.Is(unix.MountSetattr(-1, "", 0, &unix.MountAttr{}), unix.ENOSYS) {
		err = fmt.Errorf("Linux %s cannot confine the members: boot 5.12 or later", release)
	}
	return check("kernel", "Linux "+release, err)
}

func checkMemory() api.Check {
	var host unix.Sysinfo_t
	err := unix.Sysinfo(&host)
	total := uint64(host.Totalram) * uint64(host.Unit) //nolint:unconvert // the field's type differs by architecture
	if err == nil && total < minMemory*9/10 {
		err = fmt.Errorf("%d MiB is too little for a cluster: give the machine at least 1 GiB", total>>20)
	}
	return check("memory", fmt.Sprintf("%d MiB", total>>20), err)
}

func checkFirewall() api.Check {
	dropping, err := netns.CheckFirewall()
	if len(dropping) > 0 {
		err = fmt.Errorf("the chain %s drops forwarded packets, so clusters cannot reach the internet: accept those to and from links named bt* there",
			strings.Join(dropping, " and "))
	}
	return check("firewall", "no other table drops forwarded packets", err)
}

func checkRange(cfg *config.Config) api.Check {
	host, err := netns.ReadHost()
	if !cfg.Network.Range.IsValid() {
		return check("range", "picked to avoid the host's networks", err)
	}
	if network, overlaps := host.Overlap(cfg.Network.Range.Prefix); overlaps {
		err = fmt.Errorf("network.range %s overlaps the host's network %s: choose another, or remove the setting", cfg.Network.Range, network)
	}
	return check("range", cfg.Network.Range.String(), err)
}

func (o Options) checkState() api.Check {
	stamp, err := o.readableStamp()
	if errors.Is(err, fs.ErrNotExist) {
		return check("state", o.StateDir+" is new", nil)
	}
	return check("state", fmt.Sprintf("%s, appliance %s, format %d", o.StateDir, stamp.Appliance, stamp.Format), err)
}

// fileSystem describes the one that dir is on, or would be made on.
func fileSystem(dir string) (stat unix.Statfs_t, err error) {
	for err = unix.Statfs(dir, &stat); err != nil && dir != filepath.Dir(dir); err = unix.Statfs(dir, &stat) {
		dir = filepath.Dir(dir)
	}
	return stat, err
}

func checkDisk(dir string) api.Check {
	stat, err := fileSystem(dir)
	free := stat.Bavail * uint64(stat.Bsize)
	switch {
	case err != nil:
	case stat.Flags&unix.ST_RDONLY != 0:
		err = fmt.Errorf("%s is on a read-only file system: name another directory with --state-dir", dir)
	case free < minFreeDisk:
		err = fmt.Errorf("only %d MiB are free under %s: make room, or delete a cluster", free>>20, dir)
	}
	return check("disk", fmt.Sprintf("%.1f GiB free", float64(free)/(1<<30)), err)
}

func (o Options) checkPostgres(ctx context.Context, cfg *config.Config) api.Check {
	if cfg.Postgres.URL != "" {
		server, err := postgres.Connect(ctx, cfg.Postgres.URL, 1)
		if err == nil {
			err = server.Close()
		}
		return check("postgres", "the external server answers", err)
	}
	var found programs.Installation
	source, err := o.postgresSource(cfg)
	if err == nil {
		found, err = source.Find(ctx)
	}
	if err == nil && source.Major != 0 {
		err = postgres.CheckData(o.state().Postgres(), found.Major)
	}
	return check("postgres", fmt.Sprintf("%d in %s", found.Major, found.Dir), err)
}

// checkKVM fails only if the lack of KVM keeps the configured bidder from selling.
func (o Options) checkKVM(cfg *config.Config) api.Check {
	found, err := qemu.KnownAcceleration(programs.Cache(o.CacheDir))
	switch bidder := cfg.Market.Bidder; {
	case err != nil || found.Accelerator == qemu.KVM:
		return check("accelerator", "KVM", err)
	case found.Accelerator == "":
		return check("accelerator", "/dev/kvm opens, and a bidder tests it when it starts", nil)
	case bidder != nil && !bidder.Sell.AllowEmulation:
		err = fmt.Errorf("KVM does not work (%s), so the bidder sells nothing: turn on hardware virtualisation, or set market.bidder.sell.allowEmulation", found.NoKVM)
	}
	return check("accelerator", fmt.Sprintf("software emulation, which is slow, because KVM does not work (%s)", found.NoKVM), err)
}

func (o Options) checkKubernetes(cfg *config.Config) api.Check {
	dir, err := o.kubernetesSource(cfg).Find(cfg.Kubernetes.Version)
	detail := cfg.Kubernetes.Version + " in " + dir
	if err != nil {
		return check("kubernetes", "", err)
	}
	if stat, err := fileSystem(dir); err == nil && stat.Flags&unix.ST_NOEXEC != 0 {
		return check("kubernetes", "", fmt.Errorf("members cannot run from %s, which is mounted noexec: set BERTH_CACHE_DIR to another directory", dir))
	}
	summed, err := programs.VerifySums(dir)
	if summed {
		detail += ", checksums match"
	}
	return check("kubernetes", detail, err)
}
