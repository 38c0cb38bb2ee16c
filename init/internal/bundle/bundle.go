//go:build linux

// Package bundle collects a machine's logs and state for whoever helps its operator.
//
// It takes only what it lists, so no key, vault, database or seed is ever opened, and it then blanks what looks like
// a secret in the rest.
package bundle

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/process"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/init/internal/restart"
)

const (
	logLines = 5000
	// daemonWait keeps a daemon that hangs, which may be the reason for the bundle, from holding it up.
	daemonWait = time.Minute
)

// An archive notes what could not be collected, and goes on.
type archive struct {
	tar    *tar.Writer
	redact func([]byte) []byte
	failed error
}

// Write writes the bundle as a gzipped tar file. Status is the console's text.
func Write(ctx context.Context, to io.Writer, status string) error {
	packed, _ := gzip.NewWriterLevel(to, gzip.BestSpeed) // the level is valid
	a := &archive{tar: tar.NewWriter(packed), redact: redactor()}
	a.add("status.txt", []byte(status+"\n"), nil)
	a.addMachine()
	for _, log := range []string{paths.InitLog, paths.DaemonLog} {
		var text bytes.Buffer
		err := process.CopyLog(ctx, &text, log, logLines, false)
		a.add("logs/"+filepath.Base(log), text.Bytes(), err)
	}
	if evidence, _ := os.ReadFile(filepath.Join(paths.Logs, restart.LogFile)); len(evidence) > 0 {
		a.add("logs/"+restart.LogFile, evidence, nil)
	}
	cfg, err := config.Load(paths.Config)
	if err == nil {
		cfg = cfg.Redacted()
	}
	a.addJSON("config.json", cfg, err)
	a.addDaemon(ctx)
	return errors.Join(a.failed, a.tar.Close(), packed.Close())
}

func (a *archive) add(name string, text []byte, err error) {
	if err != nil {
		name, text = name+".error", fmt.Appendln(nil, err)
	}
	if a.failed != nil {
		return
	}
	text = a.redact(text)
	if a.failed = a.tar.WriteHeader(&tar.Header{Name: "berth-support/" + name, Mode: 0o644, Size: int64(len(text)), ModTime: time.Now()}); a.failed == nil {
		_, a.failed = a.tar.Write(text)
	}
}

func (a *archive) addJSON(name string, value any, err error) {
	var text []byte
	if err == nil {
		text, err = json.MarshalIndent(value, "", "  ")
	}
	a.add(name, text, err)
}

func (a *archive) addMachine() {
	const readAll = 3 // SYSLOG_ACTION_READ_ALL
	kernel := make([]byte, 1<<20)
	n, err := unix.Klogctl(readAll, kernel)
	a.add("logs/kernel.log", kernel[:max(n, 0)], err)

	for name, patterns := range map[string][]string{
		"system.txt": {"/proc/version", "/proc/cmdline", "/proc/uptime", "/proc/loadavg", "/proc/meminfo", "/proc/pressure/*", "/usr/share/doc/packages"},
		"hardware.txt": {"/proc/cpuinfo", "/proc/modules", "/proc/misc", "/sys/bus/pci/devices/*/uevent", "/sys/class/watchdog/*/identity", "/sys/class/watchdog/*/state",
			"/usr/share/doc/missing-firmware"},
		"disks.txt":     {"/proc/partitions", "/proc/self/mounts", "/proc/diskstats", "/proc/mdstat"},
		"processes.txt": {"/proc/[0-9]*/stat"},
		"resolver.txt":  {paths.ResolvConf},
	} {
		var text []byte
		for _, pattern := range patterns {
			files, _ := filepath.Glob(pattern)
			for _, file := range files {
				// A process or a device may have gone since.
				if content, err := os.ReadFile(file); err == nil {
					text = fmt.Appendf(text, "==> %s\n%s\n", file, content)
				}
			}
		}
		a.add(name, text, nil)
	}

	var text []byte
	links, err := netlink.LinkList()
	for _, link := range links {
		addresses, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
		routes, _ := netlink.RouteList(link, netlink.FAMILY_ALL)
		l := link.Attrs()
		text = fmt.Appendf(text, "%s %s %s mtu %d %s\n  addresses %v\n  routes %v\n", l.Name, link.Type(), l.HardwareAddr, l.MTU, l.OperState, addresses, routes)
	}
	a.add("network.txt", text, err)
}

func (a *archive) addDaemon(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, daemonWait)
	defer cancel()
	daemon, err := client.New(paths.AdminKubeconfig)
	if err != nil {
		a.add("daemon.json", nil, err)
		return
	}
	status, err := daemon.Daemon(ctx)
	a.addJSON("daemon.json", status, err)
	var list api.ClusterList
	err = daemon.List(ctx, &list)
	for i := range list.Items {
		// Annotations hold whatever their authors put there.
		list.Items[i].Annotations, list.Items[i].ManagedFields = nil, nil
	}
	a.addJSON("clusters.json", list, err)
	for _, cluster := range list.Items {
		for _, member := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
			var text []byte
			log, err := daemon.Logs(ctx, &cluster, member, logLines/10, false)
			if err == nil {
				text, err = io.ReadAll(log)
				log.Close()
			}
			a.add(fmt.Sprintf("logs/%s/%s/%s.log", cluster.Namespace, cluster.Name, member), text, err)
		}
	}
}

// redactor returns a function that blanks private keys, tokens, passwords, and the user and query of each URL.
func redactor() func([]byte) []byte {
	// The first group of each stays.
	var patterns []*regexp.Regexp
	for _, pattern := range []string{
		`(?s)(PRIVATE KEY-----).*?(?:PRIVATE KEY-----|\z)`,
		`(://)[^\s/"]*@`,
		`(://[^\s"?]*\?)[^\s"]+`,
		`(?i)(bearer )[\w.~+/=-]{16,}`,
		`(?i)((?:password|passwd|token|secret)\\?"?(?:=|": ?)\\?"?)[^\s"\\]+`,
		`(eyJ)[\w-]+\.[\w-]+\.[\w-]+`,
	} {
		patterns = append(patterns, regexp.MustCompile(pattern))
	}
	return func(text []byte) []byte {
		for _, pattern := range patterns {
			text = pattern.ReplaceAll(text, []byte("${1}[removed]"))
		}
		return text
	}
}
