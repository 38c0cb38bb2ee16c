//go:build linux

package previews

import (
	"bytes"
	"errors"
	"runtime"
	"testing"

	"github.com/berth/berth/components/oci"
	"github.com/berth/berth/tests/internal/rig"
)

func TestHostJoinsItsOwnCluster(t *testing.T) {
	t.Parallel()
	host := rig.NewInternet(t).Connect(rig.NewHost(t))
	host.Serve("")
	c, machine := host.Create("web"), rig.NewMachine(host)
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

	t.Log("leaving stops a node in the foreground")
	machine.Output(machine.Shell("berth node leave"))
	rig.Eventually(t, func() error {
		if got := machine.Run(machine.Shell("grep -v Z /proc/$(cat /run/agent.pid)/status | grep ^State")); got.Code == 0 {
			return errors.New("the agent still runs")
		}
		return nil
	})
}
