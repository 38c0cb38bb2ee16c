//go:build linux

package e2e

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

func coldCluster(name, spec string) string {
	return fmt.Sprintf("apiVersion: socialweb.computer/v1alpha1\nkind: Cluster\nmetadata: {name: %s}\nspec: {running: false, %s}\n", name, spec)
}

func TestControlAPI(t *testing.T) {
	d := serve(t, "")
	control := d.Admin()

	t.Log("kubectl works on Cluster objects, and the schema refuses bad ones")
	control.Apply(coldCluster("cold", "sleepAfter: 10m"))
	d.AwaitReason("cold", api.ReasonStopped)
	rig.Contains(t, control.Kubectl("get", "clusters"), "PHASE", "cold", "Unavailable", "1.37.3")
	rig.Contains(t, control.Kubectl("explain", "cluster.spec.sleepAfter"), "idle")
	for manifest, word := range map[string]string{
		coldCluster("a.b", ""):                           "lowercase letters",
		coldCluster("bad", "version: latest"):            "spec.version",
		coldCluster("bad", "sleepAfter: soon"):           "spec.sleepAfter",
		coldCluster("bad", "sleep: 1m"):                  "unknown field",
		coldCluster("cold", "account: did:web:example"):  "cannot change",
		coldCluster("cold", "podWait: -1s"):              "spec.podWait",
		coldCluster("bad", "apiAudiences: ['a,--flag']"): "spec.apiAudiences",
	} {
		control.Fails(control.KubectlCommand("apply", "-f", d.File(manifest)), word)
	}
	control.Fails(control.KubectlCommand("delete", "crd", "clusters.socialweb.computer"), "only the daemon")

	t.Log("nothing is served without a certificate, and the monitor's reads only")
	authority, err := os.ReadFile(filepath.Join(d.State, "control-ca.crt"))
	rig.Check(t, err)
	monitor, err := tls.LoadX509KeyPair(filepath.Join(d.State, "monitor.pem"), filepath.Join(d.State, "monitor.pem"))
	rig.Check(t, err)
	get := func(path string, certificates ...tls.Certificate) (int, string) {
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(authority)
		client := http.Client{Transport: &http.Transport{DialContext: d.Dial, DisableKeepAlives: true, TLSClientConfig: &tls.Config{RootCAs: roots, Certificates: certificates}}}
		response, err := client.Get(control.Config().Host + path)
		rig.Check(t, err)
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return response.StatusCode, string(body)
	}
	for path, want := range map[string]int{
		"/healthz": 200, "/livez": 200, "/readyz": 200, "/metrics": 200, "/berth/v1/status": 200,
		"/apis/socialweb.computer/v1alpha1/clusters": 403, "/berth/v1/namespaces/default/clusters/cold/credentials": 403,
	} {
		stranger, _ := get(path)
		if code, body := get(path, monitor); stranger != http.StatusUnauthorized || code != want {
			t.Errorf("%s answers a stranger %d and the monitor %d, want 401 and %d: %s", path, stranger, code, want, body)
		}
	}
	_, metrics := get("/metrics", monitor)
	rig.Contains(t, metrics, `berth_clusters{phase="Unavailable"} 1`, `berth_cluster_phase{name="cold",namespace="default",phase="Unavailable"} 1`, "berth_postgres_connections", "go_goroutines")

	t.Log("the command line reaches a daemon through a kubeconfig alone")
	rig.Contains(t, d.Berth("cluster", "list", "--state-dir", "/nowhere", "--kubeconfig", control.Kubeconfig), "cold")
	rig.Contains(t, d.Berth("cluster", "get", "cold", "-o", "YAML"), "kind: Cluster", "sleepAfter: 10m")
	rig.Contains(t, d.Berth("__complete", "cluster", "get", ""), "cold")
	rig.Contains(t, d.Berth("completion", "bash"), "__start_berth")
	rig.Contains(t, d.Berth("doctor"), "checksums match", "vault")

	t.Log("two accounts may pick one name")
	for _, owner := range []string{"did:web:one.example", "did:web:two.example"} {
		d.Berth("cluster", "create", "shared", "--owner", owner)
		d.Berth("cluster", "stop", "shared", "--owner", owner)
	}
	d.BerthFails("cluster delete shared", "--owner")
	d.Berth("cluster", "delete", "shared", "--owner", "did:web:one.example", "--wait")
	rig.Contains(t, d.Berth("cluster", "get", "shared"), "did:web:two.example")

	t.Log("a second appliance on the host takes a share of its own")
	neighbour := *d.Host
	neighbour.State += " 2"
	if other := neighbour.Serve("").Status; other.Range == d.Status.Range || other.Ports == d.Status.Ports {
		t.Errorf("both appliances have %s or %s", other.Range, other.Ports)
	}
}

func TestAtMostFourClustersStartAtOnce(t *testing.T) {
	t.Parallel()
	host, programs := rig.NewHost(t), t.TempDir()
	for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		rig.Check(t, os.WriteFile(filepath.Join(programs, name), []byte("#!/bin/sh\nexec sleep 3600\n"), 0o755))
	}
	d := host.Serve(fmt.Sprintf("limits: {startTime: 1h}\nkubernetes: {paths: {1.37.3: %q}}\nclusters: [{name: c1}, {name: c2}, {name: c3}, {name: c4}, {name: c5}, {name: c6}]", programs))
	awaitQueue := func(starting, waiting int) (names []string) {
		t.Helper()
		rig.Eventually(t, func() error {
			all := d.Admin().Kubectl("get", "clusters", "-o", `jsonpath={range .items[*]}{.metadata.name}={.status.conditions[?(@.type=="Ready")].message}{"\n"}{end}`)
			names = nil
			for line := range strings.Lines(all) {
				if name, found := strings.CutSuffix(line, "=starting kube-apiserver\n"); found {
					names = append(names, name)
				}
			}
			if len(names) != starting || strings.Count(all, "waiting for other clusters") != waiting {
				return fmt.Errorf("want %d starting and %d waiting:\n%s", starting, waiting, all)
			}
			return nil
		})
		return names
	}
	d.Berth("cluster", "delete", awaitQueue(4, 2)[0], "--wait")
	awaitQueue(4, 1)
}
