//go:build linux

package previews

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

const clones = 10

// The guide's commands run on another machine than the appliance, with nothing but a token.
func TestPreviews(t *testing.T) {
	t.Parallel()
	w, guide := newWorld(t), rig.Blocks(t, "docs/previews.md", "sh")
	if len(guide) != 4 {
		t.Fatalf("the guide has %d blocks of commands, and this test knows 4", len(guide))
	}
	// Several commands of a block wait for something, so each runs by itself and has a Patience of its own.
	run := func(on *rig.Host, block string, env ...string) (output string) {
		t.Helper()
		for command := range strings.Lines(block) {
			got := w.shell(on, command, env...)
			if got.Code != 0 {
				t.Fatalf("%sends with %d:\n%s%s\n%s", command, got.Code, got.Stdout, got.Stderr, w.Berth("cluster", "get", "base")+w.ReachAtPort("base").Kubectl("events", "--types=Warning"))
			}
			output += got.Stdout
		}
		return output
	}
	token := "BERTH_TOKEN=" + strings.TrimSpace(run(w.Host, strings.ReplaceAll(guide[0], "sudo ", "")))
	run(w.visitor, guide[1], token)
	base := w.ReachAtPort("base")

	t.Log("curl reaches the chart both ways")
	w.await("count 1, secret from-the-chart", "--request POST https://shop.example.com/count")
	rig.Contains(t, base.Kubectl("get", "service", "web", "-o", "jsonpath={.status.loadBalancer}"), applianceAddress, `"ipMode":"Proxy"`, `"port":8080`)
	w.await("count 1,", "http://"+applianceAddress+":8080/count")
	checkUDP(w)
	rig.Contains(t, w.curl("http://shop.example.com/count?a=b"), "308", "Location: https://shop.example.com/count?a=b")
	checkPods(w, base)

	t.Log("ten clones run at once")
	var making sync.WaitGroup
	for i := 2; i <= clones; i++ {
		making.Go(func() {
			if got := w.shell(w.visitor, fmt.Sprintf("berth cluster create pr-%d --from base --sleep-workloads", i), token); got.Code != 0 {
				t.Error(got.Stderr)
			}
		})
	}
	making.Wait()
	rig.Check(t, os.Symlink(w.ProbeImage("shop:pr-1"), filepath.Join(w.project, "pr.tar")))
	rig.Contains(t, run(w.visitor, guide[2], token, "PR=1"), "count 1, secret from-the-chart")
	for i := 1; i <= clones; i++ {
		w.await("count 1, secret from-the-chart", urlOf(i))
	}
	w.await("count 2,", "--request POST "+urlOf(2))
	w.await("count 1,", urlOf(3))
	w.await("count 1,", "https://shop.example.com/count")
	checkKeys(w, base, w.ReachAtPort("pr-2"), w.ReachAtPort("pr-3"))
	rig.Contains(t, w.shell(w.visitor, "berth cluster create pr-11 --from base", token).Stderr+w.shell(w.visitor, "berth cluster create pr-12", token).Stderr, "12 clusters")
	run(w.visitor, guide[3], token, "PR=1")
	for i := 3; i <= clones+1; i++ {
		w.Berth("cluster", "delete", fmt.Sprint("pr-", i), "--yes")
	}

	checkSleep(w)
	checkAutoscaling(w, base)
	checkGuards(w, base)

	t.Log("the pods outlast the daemon, and nothing outlasts its cluster")
	before := base.AwaitPod("redis", nil)
	w.Reexecute()
	w.await("count 1,", "https://shop.example.com/count")
	if after := base.AwaitPod("redis", nil); after.UID != before.UID || after.Status.ContainerStatuses[0].RestartCount != 0 {
		t.Errorf("Redis was disturbed: %+v", after.Status)
	}
	w.Berth("cluster", "delete", "pr-2", "--yes", "--wait")
	w.Berth("cluster", "delete", "base", "--yes", "--wait")
	rig.Eventually(t, func() error {
		if left, _ := filepath.Glob(filepath.Join(w.State, "local-nodes", "*", "*", "*")); len(left) > 0 {
			return fmt.Errorf("these are left: %q", left)
		}
		return nil
	})
}

func urlOf(clone int) string { return fmt.Sprintf("https://shop-pr-%d.%s/count", clone, domain) }

func checkUDP(w *world) {
	conn, err := w.visitor.Dial(w.T.Context(), "udp", applianceAddress+":7777")
	rig.Check(w.T, err)
	defer conn.Close()
	rig.Eventually(w.T, func() error {
		answer := make([]byte, 64)
		fmt.Fprint(conn, "hello")
		rig.Check(w.T, conn.SetReadDeadline(time.Now().Add(time.Second)))
		if size, err := conn.Read(answer); string(answer[:size]) != "echo hello" {
			return fmt.Errorf("UDP gives %q: %w", answer[:size], err)
		}
		return nil
	})
}

// checkPods looks from a pod that is not the chart's.
func checkPods(w *world, c *rig.Cluster) {
	w.T.Log("the policy and the fence hold, and kube-dns resolves")
	c.Kubectl("run", "other", "--image=docker.io/library/shop:main", "--image-pull-policy=Always", "--labels=app=other", "--", "serve")
	c.AwaitPod("other", nil)
	get := func(words, url string) { c.AwaitKubectl(words, "exec", "other", "--", "/program", "get", url) }
	get("count 1,", "http://web:8080/count")
	get("!timeout", "http://redis:6379")
	get("!dial tcp", "http://"+applianceAddress+":7443")
	// The server has no use for HTTP, but its name was found.
	if got := c.Run(c.KubectlCommand("exec", "other", "--", "/program", "get", "http://kube-dns.kube-system.svc.cluster.local:1")); strings.Contains(got.Stderr, "lookup") {
		w.T.Error(got.Stderr)
	}
	c.Kubectl("delete", "pod", "other")
}

func checkKeys(w *world, all ...*rig.Cluster) {
	w.T.Log("none takes another's token or kubeconfig")
	for _, from := range all {
		token := strings.TrimSpace(from.Kubectl("create", "token", "default"))
		for _, to := range all {
			cfg := to.Config()
			cfg.CertData, cfg.KeyData, cfg.BearerToken = nil, nil, token
			if got := statusOf(to, cfg); (got == http.StatusOK) != (from == to) {
				w.T.Errorf("%s answers %d to a token of %s", to.Name, got, from.Name)
			}
			cfg.CertData, cfg.KeyData, cfg.BearerToken = from.Config().CertData, from.Config().KeyData, ""
			if got := statusOf(to, cfg); (got == http.StatusOK) != (from == to) {
				w.T.Errorf("%s answers %d to a kubeconfig of %s", to.Name, got, from.Name)
			}
		}
	}
}

func checkSleep(w *world) {
	w.T.Log("one sleeps with no process, and a single curl gets its page")
	w.Berth("cluster", "set", "pr-2", "--sleep-after", "10s")
	instance := w.AwaitReason("pr-2", api.ReasonSleeping).Status.Instance
	if w.Group().Child(instance).Populated() || w.Group().Child("nodes").Child(instance).Populated() {
		w.T.Error("it still has a process")
	}
	rig.Contains(w.T, w.curl("https://guess."+domain), "No app has this name")
	if phase := w.Object("pr-2").Phase(); phase != api.PhaseSleeping {
		w.T.Errorf("it is %s without a visitor", phase)
	}
	rig.Contains(w.T, w.curl(urlOf(2)), "count 2, secret from-the-chart")
}

func checkAutoscaling(w *world, c *rig.Cluster) {
	w.T.Log("load scales it up")
	c.AwaitKubectl("redis-0", "top", "pods")
	c.AwaitKubectl("-local1", "top", "nodes")
	rig.Eventually(w.T, func() error {
		w.curl("'https://shop.example.com/work?[1-40]'")
		if ready := c.Kubectl("get", "deployment", "web", "-o", "jsonpath={.status.readyReplicas}"); ready != "2" {
			return fmt.Errorf("%s are ready: %s", ready, c.Kubectl("describe", "hpa"))
		}
		return nil
	})
}

func checkGuards(w *world, c *rig.Cluster) {
	w.T.Log("an Ingress asks for a password, keeps to its source ranges, and carries gRPC")
	const nginx, admin = "nginx.ingress.kubernetes.io/", "https://admin." + domain + "/count"
	// The hash is of "secret".
	c.Kubectl("create", "secret", "generic", "people", "--from-literal=auth=ada:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=")
	c.Kubectl("create", "ingress", "admin", "--rule=admin."+domain+"/*=web:http", "--annotation="+nginx+"auth-type=basic", "--annotation="+nginx+"auth-secret=people")
	w.await("count 1,", "--user ada:secret "+admin)
	rig.Contains(w.T, w.curl("--user ada:guess "+admin), "HTTP/2 401")
	c.Kubectl("annotate", "ingress", "admin", nginx+"whitelist-source-range=11.0.9.0/24")
	w.await("HTTP/2 403", "--user ada:secret "+admin)
	c.Kubectl("expose", "deployment", "web", "--name=calls", "--port=9090")
	c.Kubectl("create", "ingress", "calls", "--rule=calls."+domain+"/*=calls:9090")
	w.await("the pod speaks HTTP/2.0\ngrpc-status: 0", "--header Content-Type:application/grpc https://calls."+domain)

	w.T.Log("so does a LoadBalancer, and it gets none of Berth's ports")
	c.Kubectl("patch", "service", "web", "-p", `{"spec": {"loadBalancerSourceRanges": ["11.0.9.0/24"]}}`)
	w.await("curl: (", "http://"+applianceAddress+":8080/count")
	c.Kubectl("expose", "deployment", "web", "--name=greedy", "--type=LoadBalancer", "--port=22", "--target-port=8080")
	portOf := []string{"get", "service", "greedy", "-o", "jsonpath={.status.loadBalancer.ingress[0].ports[0].port}"}
	c.AwaitKubectl("1", portOf...)
	w.await("count 1,", "http://"+applianceAddress+":"+c.Kubectl(portOf...)+"/count")
	w.Berth("cluster", "set", "base", "--load-balancer-ports", "0")
	c.AwaitKubectl("Warning", "events", "--for", "service/greedy")
}
