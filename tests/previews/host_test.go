//go:build linux

package previews

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/oci"
	"github.com/berth/berth/tests/internal/rig"
)

func TestHostJoinsItsOwnCluster(t *testing.T) {
	t.Parallel()
	internet := rig.NewInternet(t)
	host, elsewhere := internet.Connect(rig.NewHost(t)), internet.Connect(rig.NewHost(t))
	elsewhere.ServeRegistry(registryAddress, filepath.Join(t.TempDir(), "log"), nil, nil).Push("redis", "7", redisImage(host))
	d := host.Serve(fmt.Sprintf("{vault: {program: %q}, nodes: {registries: {%q: {plainHTTP: true}}}}", rig.BaoProgram(t), registryAddress))
	c, machine := host.Create("web", "--vault"), rig.NewMachine(host)
	c.Join(machine, "self")
	host.Output(host.Command("zstd", "-o", host.State+"/image.zst", host.ProbeImage("probe")))
	host.Berth("cluster", "load-image", "web", host.State+"/image.zst")

	t.Log("another architecture does not replace the image")
	var foreign bytes.Buffer
	other := map[string]string{"amd64": "arm64", "arm64": "amd64"}[runtime.GOARCH]
	rig.Check(t, oci.Write(&foreign, "probe", other, []byte("another program")))
	host.BerthFails("cluster load-image web "+host.File(foreign.String()), other)

	c.AwaitNode("self")
	c.AwaitKubectl("created", "run", "app", "--image=probe", "--labels=app=app", "--", "serve")
	c.AwaitPod("app", nil)
	c.AwaitKubectl("gitVersion", "exec", "app", "--", "/program", "get", "https://kubernetes.default.svc/version")
	c.Kubectl("get", "namespaces")

	t.Log("a pod logs in to the vault, and reads the folder that a Role opens")
	bao(d, "web", "$bao kv put secret/default/db password=opened; $bao kv put secret/other/db password=closed")
	c.ApplyFlow("{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: vault}, rules: [{apiGroups: [" + api.Group + "], resources: [vaultsecrets], verbs: [get]}]}")
	c.Kubectl("create", "rolebinding", "vault", "--role=vault", "--serviceaccount=default:default")
	c.AwaitKubectl("opened", "exec", "app", "--", "/program", "vault", "default/db")
	rig.Contains(t, c.Kubectl("exec", "app", "--", "/program", "vault", "other/db"), "permission denied")

	t.Log("a registry may speak plain HTTP")
	c.Kubectl("run", "redis", "--image="+registryAddress+"/redis:7", "--labels=app=redis")
	c.AwaitPod("redis", nil)

	t.Log("leaving stops a node in the foreground")
	machine.Output(machine.Shell("berth node leave"))
	rig.Eventually(t, func() error {
		if got := machine.Run(machine.Shell("grep -v Z /proc/$(cat /run/agent.pid)/status | grep ^State")); got.Code == 0 {
			return errors.New("the agent still runs")
		}
		return nil
	})
}
