//go:build linux

package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/tests/internal/rig"
)

// placement describes all that ties a cluster to its data, its address and its running processes.
func placement(d *rig.Daemon, name string) string {
	d.T.Helper()
	cluster := d.Object(name)
	status := cluster.Status
	running, err := d.Group().Child(status.Instance).Processes()
	rig.Check(d.T, err)
	return fmt.Sprintf("%s at %s in %s, slot %s with %s, the members %v and the processes %v", status.Instance, status.URL, status.Subnet,
		status.Slot, status.Version, slices.Sorted(slices.Values(rig.PIDs(cluster))), slices.Sorted(slices.Values(running)))
}

// The same for a guest is in tests/market.
func TestClustersOfTheFirstReleaseAreAdopted(t *testing.T) {
	t.Parallel()
	host, program := rig.NewHost(t), rig.BaoProgram(t)
	host.Spares = true
	d := host.ServeFirstRelease(fmt.Sprintf("vault: {program: %q}", program))

	t.Log("the first release has a cluster in its second slot and with a vault, one that sleeps, one that is stopped, and a spare")
	d.AwaitSpares(1)
	asleep := d.Create("asleep")
	asleep.Kubectl("create", "configmap", "kept")
	d.Berth("cluster", "sleep", "asleep")
	d.Admin().Apply(coldCluster("cold", "version: 1.38.0"))
	web := &vaultUser{Cluster: d.Create("web", "--version", "1.34.0", "--vault", "--owner", "did:web:alice.example"), program: program}
	d.Berth("cluster", "upgrade", "web", "--version", "1.34.3", "--wait")
	web.Kubectl("create", "secret", "generic", "kept", "--from-literal", "a=b")
	web.awaitVault(api.ReasonVaultServing, "")
	web.signIn()
	web.Apply(externalSecret("db", "data: [{secretKey: password, remoteRef: {key: shop/db, property: password}}]"))
	web.follows("before")
	revoked := d.Reach("web")
	revokeKubeconfig(revoked)
	spare, _ := theSpare(d)
	rig.Eventually(t, func() error {
		// The first slot ends a little after the upgrade.
		if running, err := d.Group().Child(d.Object("web").Status.Instance).Processes(); len(running) != 4 {
			return fmt.Errorf("the cluster has the processes %v (%w)", running, err)
		}
		return nil
	})
	reasons := map[string]string{"web": api.ReasonServing, "asleep": api.ReasonSleeping, "cold": api.ReasonStopped}
	describe := func() map[string]string {
		postmaster, _, _ := strings.Cut(string(readAll(t, filepath.Join(d.State, "postgres", "server", "data", "postmaster.pid"))), "\n")
		all := map[string]string{"PostgreSQL": "process " + postmaster}
		for name, reason := range reasons {
			d.AwaitReason(name, reason)
			all[name] = placement(d, name)
		}
		return all
	}
	before, writes := describe(), web.StartWriter()
	writes.AwaitMore()

	t.Log("after SIGHUP the same processes serve the same data, to the same credentials")
	d.Upgrade()
	writes.AwaitMore()
	writes.CheckKept()
	rig.Contains(t, web.Kubectl("get", "secret", "kept", "-o", "yaml"), "a: Yg==")
	isRevoked(revoked)
	web.awaitVault(api.ReasonVaultServing, "")
	rig.Contains(t, web.bao("kv", "get", "-field=password", "secret/shop/db"), "before")
	web.follows("after")
	for name, now := range describe() {
		if now != before[name] {
			t.Errorf("%s was %s, and is %s", name, before[name], now)
		}
	}

	t.Log("the next cluster has the new default in place of the old spare, and both get the class berth as their default")
	d.AwaitSpares(1)
	for _, c := range []*rig.Cluster{d.Create("new"), web.Cluster} {
		c.AwaitKubectl("berth=true local= ", "get", "storageclasses", "-o", `jsonpath={range .items[*]}{.metadata.name}={.metadata.annotations.storageclass\.kubernetes\.io/is-default-class} {end}`)
	}
	if made := d.Object("new"); made.Status.Instance == spare || made.Status.Version != config.Default().Kubernetes.Version {
		t.Errorf("the spare was %s, and the new cluster is %+v", spare, made.Status)
	}
	d.AwaitNoMembers(spare)

	t.Log("a cluster whose version would be refused today can still be changed, and has an alert")
	d.Admin().Kubectl("patch", "cluster", "cold", "--type", "merge", "-p", `{"spec": {"sleepAfter": "1h"}}`)
	rig.Contains(t, d.Berth("status"), "cold: it runs Kubernetes 1.38.0", "asleep: Kubernetes 1.34 ended")
	d.Berth("config", "apply", d.File(fmt.Sprintf("{spares: 0, vault: {program: %q}}", program)))

	t.Log("the new daemon wakes, rolls back and deletes what it has adopted")
	asleep.Kubectl("get", "configmap", "kept")
	rig.Contains(t, asleep.Kubectl("get", "--raw", "/version"), `"v1.34.3`)
	d.Berth("cluster", "rollback", "web", "--wait")
	rig.Contains(t, d.Reach("web").Kubectl("get", "--raw", "/version"), `"v1.34.0`)
	for _, name := range []string{"web", "asleep", "cold", "new"} {
		instance := d.Object(name).Status.Instance
		d.Berth("cluster", "delete", name, "--wait")
		d.AwaitNoMembers(instance)
	}
	hasOnly(d, 0)
}
