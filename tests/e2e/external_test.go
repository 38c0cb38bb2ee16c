//go:build linux

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/openbao/baotest"
	"github.com/berth/berth/tests/internal/rig"
)

func TestExternalPostgresAndOpenBao(t *testing.T) {
	const password = "the-url's-password"
	provider := serve(t, "")
	host := rig.NewHost(t)
	bao := baotest.Start(t, host.Namespace)
	d := host.Serve(fmt.Sprintf("postgres: {url: %q}\nvault: {openbao: {address: %q, tokenFile: %q}}",
		provider.LendPostgres(password), baotest.Address, bao.TokenFile(time.Hour)))
	demo := d.Create("demo")
	demo.Kubectl("create", "configmap", "kept")
	instance := d.Object("demo").Status.Instance
	stored := func() (databases int, inVault bool) {
		_, err := bao.Root.KVv2("secret").Get(t.Context(), "berth/clusters/"+instance+"/identity")
		return provider.Count("postgres", `SELECT count(*) FROM pg_database WHERE datname = $1`, "cluster_"+instance), err == nil
	}
	if databases, inVault := stored(); databases != 1 || !inVault {
		t.Errorf("the cluster has %d external databases, and its keys in OpenBao: %v", databases, inVault)
	}
	if _, err := os.Stat(filepath.Join(d.State, "postgres")); err == nil {
		t.Error("there is an embedded server too")
	}

	t.Log("a sealed server is reported as such, and the cluster waits for it")
	rig.Check(t, bao.Root.Sys().Seal())
	host.BerthFails("status", "sealed")
	demo.Kubectl("get", "configmap", "kept")
	d.Stop()
	restarted := host.Command(rig.Binary(), "serve")
	host.Start(restarted)
	defer func() { _, _ = restarted.Process.Signal(os.Interrupt), restarted.Wait() }()
	rig.Contains(t, host.Object("demo").Condition(api.ConditionReady).Message, "sealed", "bao operator unseal")
	bao.Unseal()
	host.AwaitReason("demo", api.ReasonServing)
	demo.Kubectl("get", "configmap", "kept")

	if shown := d.Log() + host.Berth("status") + host.Berth("doctor") + host.Berth("config", "check", filepath.Join(d.State, "config.json")); strings.Contains(shown, "s-password") {
		t.Errorf("the password shows:\n%s", shown)
	}

	t.Log("a teardown that cannot reach the vault says so, and finishes when it can")
	rig.Check(t, bao.Root.Sys().Seal())
	host.Berth("cluster", "delete", "demo")
	rig.Eventually(t, func() error {
		if ready := host.Object("demo").Condition(api.ConditionReady); ready.Reason != api.ReasonDraining || !strings.Contains(ready.Message, "sealed") {
			return fmt.Errorf("the cluster is at %+v", ready)
		}
		return nil
	})
	bao.Unseal()
	host.Berth("cluster", "delete", "demo", "--wait", "--ignore-not-found")
	if databases, inVault := stored(); databases != 0 || inVault {
		t.Errorf("the deleted cluster has %d databases, and its keys in OpenBao: %v", databases, inVault)
	}
}
