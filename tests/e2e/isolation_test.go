//go:build linux

package e2e

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/netns"
	"github.com/berth/berth/tests/internal/rig"
)

func apiServerAddress(cluster *api.Cluster) string {
	return netip.AddrPortFrom(netip.MustParsePrefix(cluster.Status.Subnet).Addr().Next().Next(), 6443).String()
}

func TestClustersAreApart(t *testing.T) {
	t.Parallel()
	// The router is the LAN's other machine, and also stands for hosts further away.
	host, router := rig.NewHost(t), rig.NewHost(t)
	host.Cable("lan", "192.168.7.2/24", router, "192.168.7.1/24")
	host.Cable("public", "198.51.100.2/24", router, "198.51.100.1/24")
	host.RouteVia("192.168.7.1")
	for _, address := range []string{"203.0.113.9/32", "169.254.7.7/32", "10.9.9.9/32"} {
		router.AddAddress("lo", address)
	}
	lab := rig.NewHost(t)
	host.Cable("lab", "192.168.8.1/24", lab, "192.168.8.2/24")
	lab.RouteVia("192.168.8.1")
	router.RouteVia("192.168.7.2")
	router.Listen(":8000")
	host.Listen(":8000")
	d := host.Serve("clusters: [{name: one}, {name: two}]")
	first, second := d.AwaitReason("one", api.ReasonServing), d.AwaitReason("two", api.ReasonServing)
	one, two := d.Reach("one"), d.Reach("two")

	t.Log("objects and certificates")
	one.Kubectl("create", "configmap", "mine")
	two.Fails(two.KubectlCommand("get", "configmap", "mine"), "NotFound")
	one.Fails(one.KubectlCommand("get", "namespaces", "--server", second.Status.URL), "certificate signed by unknown authority")
	crossed := two.Config()
	crossed.CertData, crossed.KeyData = one.Config().CertData, one.Config().KeyData
	if _, err := kubernetes.NewForConfigOrDie(crossed).CoreV1().Namespaces().List(t.Context(), metav1.ListOptions{}); !strings.Contains(fmt.Sprint(err), "not one of this cluster's") {
		t.Errorf("one's certificate at two gives %v", err)
	}
	listClusters := func(cfg *rest.Config) error {
		return kubernetes.NewForConfigOrDie(cfg).RESTClient().Get().AbsPath("/apis", api.Group, api.Version, "clusters").Do(t.Context()).Error()
	}
	control := d.Admin().Config()
	rig.Check(t, listClusters(control))
	control.CertData, control.KeyData = one.Config().CertData, one.Config().KeyData
	if err := listClusters(control); !apierrors.IsUnauthorized(err) {
		t.Errorf("one's certificate at the control API gives %v, want 401", err)
	}

	t.Log("databases")
	role := "cluster_" + first.Status.Instance
	if d.Count("postgres", `SELECT count(*) FROM pg_database WHERE datallowconn AND has_database_privilege($1, datname, 'CONNECT') AND datname <> $1`, role) != 0 {
		t.Error("one's role can open another database")
	}

	t.Log("files")
	owners := map[uint32]bool{}
	for _, cluster := range []*api.Cluster{first, second} {
		info, err := os.Stat(fmt.Sprintf("/proc/%d", rig.PIDs(cluster)[0]))
		rig.Check(t, err)
		owners[info.Sys().(*syscall.Stat_t).Uid] = true
	}
	if len(owners) != 2 {
		t.Errorf("the clusters run as the users %v", owners)
	}
	for path, want := range map[string]bool{
		filepath.Join(d.State, "clusters", first.Status.Instance, "pki"):        true,
		filepath.Join(d.State, "clusters", second.Status.Instance):              false,
		filepath.Join(d.State, "admin.kubeconfig"):                              false,
		filepath.Join("/run/berth", d.Status.Appliance, second.Status.Instance): false,
		filepath.Join("/run/berth", d.Status.Appliance, "postgres"):             false,
	} {
		if _, err := os.Stat(path); err != nil {
			t.Errorf("the host has nothing to hide: %v", err)
		}
		if _, err := os.Stat(fmt.Sprintf("/proc/%d/root%s", rig.PIDs(first)[0], path)); (err == nil) != want {
			t.Errorf("one's apiserver sees %s: %v, want %v", path, err == nil, want)
		}
	}

	t.Log("network")
	inside, err := netns.OfProcess(rig.PIDs(first)[0])
	rig.Check(t, err)
	defer inside.Close()
	gateway := netip.MustParsePrefix(first.Status.Subnet).Addr().Next().String()
	fenced := []string{
		apiServerAddress(second), gateway + ":8000", fmt.Sprint(gateway, ":", second.Status.Front.Port), "192.168.7.2:8000", "198.51.100.2:8000",
		"192.168.7.1:8000", "198.51.100.1:8000", "169.254.7.7:8000", "10.9.9.9:8000",
	}
	for _, address := range fenced {
		if fromHost, fromInside := rig.Reaches(host.Namespace, address), rig.Reaches(inside, address); !fromHost || fromInside {
			t.Errorf("%s is reached from the host: %v, and from the cluster: %v", address, fromHost, fromInside)
		}
	}
	if !rig.Reaches(inside, "203.0.113.9:8000") {
		t.Error("the internet is not reached")
	}

	if !rig.Reaches(lab.Namespace, "192.168.8.1:8000") || rig.Reaches(lab.Namespace, "192.168.7.1:8000") {
		t.Error("the host is not reached from its second network, or routes between the two")
	}

	t.Log("the operator opens one address")
	rig.Contains(t, d.Berth("config", "apply", d.File("network: {allow: [10.9.9.9]}")), "network.allow")
	if !rig.Reaches(inside, "10.9.9.9:8000") || rig.Reaches(inside, "192.168.7.1:8000") {
		t.Error("network.allow does not open that address alone")
	}

	d.Stop()
	if on := host.Run(host.Command("sh", "-c", "grep -v ^0 /proc/sys/net/ipv4/conf/*/forwarding")).Stdout; on != "" {
		t.Errorf("the daemon leaves forwarding on:\n%s", on)
	}
}

func TestDeleteLeavesNothing(t *testing.T) {
	d := serve(t, "")
	before := d.Census()
	demo := d.Create("demo")
	first := d.Object("demo")
	for name, count := range d.Census() {
		if count <= before[name] && name != "rules" {
			t.Errorf("a cluster adds no %s, so the census does not see them", name)
		}
	}
	watch, err := demo.Client().CoreV1().Pods("").Watch(context.Background(), metav1.ListOptions{})
	rig.Check(t, err)
	defer watch.Stop()
	d.Berth("cluster", "delete", "demo", "--wait")
	if after := d.Census(); fmt.Sprint(after) != fmt.Sprint(before) {
		t.Errorf("after a delete the counts are\n%v, want\n%v", after, before)
	}
	d.Berth("cluster", "delete", "demo", "--ignore-not-found")
	d.BerthFails("cluster delete demo", "not found")

	t.Log("a cluster of the same name is another, and deleteAfter removes it while it is stopped")
	d.Berth("cluster", "create", "demo", "--delete-after", "1h")
	d.Berth("cluster", "stop", "demo", "--wait")
	if second := d.Object("demo"); second.Status.Instance == first.Status.Instance || second.Status.URL != first.Status.URL {
		t.Errorf("the new cluster is %s at %s, and the old was %s at %s", second.Status.Instance, second.Status.URL, first.Status.Instance, first.Status.URL)
	}
	demo.Fails(demo.KubectlCommand("get", "namespaces"), "certificate")
	d.Admin().Kubectl("patch", "cluster", "demo", "--type", "merge", "-p", `{"spec":{"deleteAfter":"5s"}}`)
	d.Berth("cluster", "create", "early", "--delete-after", "2s")
	rig.Eventually(t, func() error {
		if list := d.Berth("cluster", "list"); strings.Count(list, "\n") > 1 {
			return fmt.Errorf("still there:\n%s", list)
		}
		return nil
	})
	if after := d.Census(); fmt.Sprint(after) != fmt.Sprint(before) {
		t.Errorf("after deleteAfter the counts are\n%v, want\n%v", after, before)
	}

	d.Stop()
	if _, err := os.Stat("/run/berth/" + d.Status.Appliance); err == nil || d.Group().Populated() {
		t.Error("the daemon left sockets or processes")
	}
}
