//go:build linux

package e2e

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// bareStart times a kube-apiserver with default settings, from its start on an empty etcd until it is ready.
func bareStart(b *testing.B) time.Duration {
	host, dir := rig.NewHost(b), b.TempDir()
	client := http.Client{Transport: &http.Transport{DialContext: host.Dial, TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	run := func(ready, program string, args ...string) (stop func()) {
		cmd := host.Command(program, args...)
		host.Start(cmd)
		for deadline := time.Now().Add(rig.Patience); time.Now().Before(deadline); time.Sleep(40 * time.Millisecond) {
			if response, err := client.Get(ready); err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK {
				return func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
			}
		}
		b.Fatalf("%s is not ready", program)
		return nil
	}
	defer run("http://127.0.0.1:2379/health", "etcd", "--data-dir", filepath.Join(dir, "etcd"))()

	// With keys at hand it makes no RSA key of its own, which takes a time that varies widely.
	ca, err := pki.NewCA("bare")
	rig.Check(b, err)
	keys := host.File(string(ca.PEM()))
	began := time.Now()
	defer run("https://127.0.0.1:6443/readyz", rig.Program("kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379",
		"--tls-cert-file="+keys, "--tls-private-key-file="+keys, "--service-account-key-file="+keys, "--service-account-signing-key-file="+keys,
		"--service-account-issuer=https://bare", "--advertise-address=198.18.0.1", "--authorization-mode=RBAC")()
	return time.Since(began)
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func anonymousMiB(b *testing.B, pid int) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	rig.Check(b, err)
	var kib float64
	_, rest, _ := strings.Cut(string(status), "RssAnon:")
	_, err = fmt.Sscan(rest, &kib)
	rig.Check(b, err)
	return kib / 1024
}

// BenchmarkCreateToReady takes turns between `cluster create --wait` and a bare apiserver, and reports medians.
func BenchmarkCreateToReady(b *testing.B) {
	d := rig.NewHost(b).Serve("")
	var creates, bares, ratios []float64
	for b.Loop() {
		bare := bareStart(b).Seconds()
		began := time.Now()
		d.Berth("cluster", "create", "timed", "--wait")
		create := time.Since(began).Seconds()
		d.Berth("cluster", "delete", "timed", "--wait")
		creates, bares, ratios = append(creates, create), append(bares, bare), append(ratios, create/bare)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(creates), "create-s")
	b.ReportMetric(median(bares), "bare-s")
	b.ReportMetric(median(ratios), "create/bare")
}

// BenchmarkIdleMemory reads anonymous memory after 30 seconds of rest, with no cluster and with one.
func BenchmarkIdleMemory(b *testing.B) {
	const rest = 30 * time.Second
	d := rig.NewHost(b).Serve("")
	time.Sleep(rest)
	empty := anonymousMiB(b, d.Status.PID)
	d.Create("idle")
	time.Sleep(rest)
	apiServer := pids(d.Object("idle"))[0]
	var daemon, baseline float64
	for b.Loop() {
		daemon, baseline = anonymousMiB(b, d.Status.PID), anonymousMiB(b, apiServer)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(empty, "empty-MiB")
	b.ReportMetric(daemon, "one-cluster-MiB")
	b.ReportMetric(daemon/baseline, "daemon/apiserver")
}
