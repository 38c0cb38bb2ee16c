//go:build linux

package nodes

import (
	"bufio"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/tests/internal/rig"
)

// dispatcherAddress is the public machine's, and the only one that a visitor knows.
const dispatcherAddress = "11.0.1.2"

// A visitor is someone on the internet, for whom every name leads to the dispatcher.
type visitor struct {
	*rig.Host
	ca *pki.Pair
}

// resolving gives a command an /etc/hosts of its own.
func (v visitor) resolving(name string, cmd *exec.Cmd) *exec.Cmd {
	hosts := v.File(dispatcherAddress + " " + name + "\n")
	return v.Command("unshare", append([]string{"--mount", "sh", "-c", `mount --bind "$0" /etc/hosts && exec "$@"`, hosts}, cmd.Args...)...)
}

// curl returns the answer's headers and body, or what went wrong.
func (v visitor) curl(name, path string, args ...string) string {
	args = append(args, "--silent", "--show-error", "--include", "--max-time", "60", "--cacert", v.File(string(v.ca.CertPEM())), "https://"+name+path)
	got := v.Run(v.resolving(name, v.Command("curl", args...)))
	return got.Stdout + got.Stderr
}

func (v visitor) await(words, name, path string, args ...string) {
	v.T.Helper()
	rig.Eventually(v.T, func() error {
		if got := v.curl(name, path, args...); !strings.Contains(got, words) {
			time.Sleep(time.Second)
			return fmt.Errorf("%s%s gives %q, want %q", name, path, got, words)
		}
		return nil
	})
}

// open sends a request, and returns the connection with the rest of the answer unread.
func (v visitor) open(name, path, headers string, status int) (io.WriteCloser, *bufio.Reader) {
	v.T.Helper()
	raw, err := v.Dial(v.T.Context(), "tcp", dispatcherAddress+":443")
	rig.Check(v.T, err)
	v.T.Cleanup(func() { raw.Close() })
	rig.Check(v.T, raw.SetDeadline(time.Now().Add(rig.Patience)))
	conn := tls.Client(raw, &tls.Config{ServerName: name, RootCAs: v.ca.Pool()})
	fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: %s\r\n%s\r\n", path, name, headers)
	rest := bufio.NewReader(conn)
	answer, err := http.ReadResponse(rest, nil) //nolint:bodyclose // the connection is closed
	if err != nil || answer.StatusCode != status {
		v.T.Fatalf("%s gives %+v, %v", path, answer, err)
	}
	return conn, rest
}

func ingress(name, host string, services map[string]string) string {
	var paths []string
	for path, service := range services {
		paths = append(paths, fmt.Sprintf("{path: %s, pathType: Prefix, backend: {service: {name: %s, port: {name: http}}}}", path, service))
	}
	return fmt.Sprintf("{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: %s}, spec: {rules: [{host: %q, http: {paths: [%s]}}]}}",
		name, host, strings.Join(paths, ", "))
}

// forged returns a Service whose endpoint is the tenant's own text.
func forged(name, address string) string {
	return fmt.Sprintf(`{apiVersion: v1, kind: Service, metadata: {name: %s}, spec: {ports: [{name: http, port: 80}]}}
---
# its endpoint
{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: %[1]s, labels: {kubernetes.io/service-name: %[1]s}},
	addressType: IPv4, ports: [{name: http, port: 8080}], endpoints: [{addresses: [%s]}]}`, name, address)
}

// A Berth and its node are each behind a NAT, and a public Berth that has no certificate carries the shared port.
func TestSharedPortBehindNAT(t *testing.T) {
	t.Parallel()
	net := rig.NewInternet(t)
	ca, err := pki.NewCA("web")
	rig.Check(t, err)
	public, v := net.Connect(rig.NewHost(t)), visitor{net.Connect(rig.NewHost(t)), ca}
	home, node := net.BehindNAT(), rig.NewMachine(net.BehindNAT())
	linkOf := func(h *rig.Host) (shown api.Link) {
		rig.Check(t, json.Unmarshal([]byte(h.Berth("link", "show", "-o", "json")), &shown))
		return shown
	}
	const dispatcher = "links: {addresses: [" + dispatcherAddress + "], peers: [%s], dispatcher: {url: 'https://apps.example.org', certFile: /none, keyFile: /none}}"
	public.Serve(fmt.Sprintf(dispatcher, ""))
	relay := linkOf(public).Ticket
	config := func(domain string) string {
		leaf, err := ca.Issue(pki.Leaf{Hosts: []string{domain, "*." + domain}, NotAfter: pki.Forever()})
		rig.Check(t, err)
		return fmt.Sprintf("{links: {relay: %s}, sharedPort: {url: 'https://%s', dispatcher: true, certFile: %q, keyFile: %[3]q}}", relay, domain, home.File(string(leaf.PEM())))
	}
	awaitStatus := func(words string) {
		t.Helper()
		rig.Eventually(t, func() error {
			if status := home.Berth("status"); !strings.Contains(status, words) {
				return fmt.Errorf("the status lacks %q:\n%s", words, status)
			}
			return nil
		})
	}

	t.Log("the status leads the operator to the right settings")
	d := home.Serve(config("guess.example.org"))
	key := linkOf(home).Key
	domain := key[:16] + ".apps.example.org"
	awaitStatus("add " + key + " to links.peers")
	public.Berth("config", "apply", public.File(fmt.Sprintf(dispatcher, key)))
	awaitStatus("set sharedPort.url to https://" + domain)
	d.Stop()
	d = home.Serve(config(domain))
	awaitStatus("carried by the dispatcher")

	t.Log("kubectl reaches each cluster from outside")
	home.Berth("cluster", "create", "other", "--owner", "did:web:other.example.org")
	reach := func(c *rig.Cluster) (cluster, string, func(...string) *exec.Cmd) {
		object := home.Object(c.Name)
		name := object.Status.Instance + "." + domain
		kubectl := func(args ...string) *exec.Cmd { return v.resolving(name, c.KubectlCommand(args...)) }
		v.Output(kubectl("get", "ingressclass", "berth"))
		// The helpers run at home, and take the cluster's own port.
		local := &rig.Cluster{Host: home, Name: c.Name, Kubeconfig: home.File(strings.Replace(home.Berth("cluster", "kubeconfig", c.Name),
			"https://"+name, fmt.Sprint("https://127.0.0.1:", object.Status.Front.Port), 1))}
		return cluster{local}, object.Status.Instance, kubectl
	}
	c, instance, kubectl := reach(home.Create("web"))
	home.Berth("cluster", "load-image", "web", home.ProbeImage(image))
	node.StartAgent(strings.TrimSpace(home.Berth("node", "token", "web", "--name", "desk")))
	home.AwaitReason("other", api.ReasonServing)
	other, otherInstance, _ := reach(home.Reach("other"))

	t.Log("curl reaches a pod through its Ingress")
	trap := home.Listen("192.168.1.2:8080")
	go func() {
		_ = http.Serve(trap, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("an endpoint was dialled from the host") }))
	}()
	app := "site-default-" + instance + "." + domain
	c.ApplyFlow(service("server"), forged("host", "192.168.1.2"), ingress("site", "", map[string]string{"/": "server", "/host": "host"}))
	c.AwaitKubectl(app, "get", "ingress", "site", "-o", "jsonpath={.status.loadBalancer.ingress[0].hostname}")
	v.await("no ready pod", app, "/")
	c.AwaitNode("desk")
	c.ApplyFlow(pod("server", "", ""))
	server := c.AwaitPod("server", nil)
	v.await("server hears", app, "/")
	v.await("cannot be reached", app, "/host")
	got := v.curl(app, "/headers?cookie=a=1%3BDomain="+domain+"&cookie=__Host-berth=1", "--cookie", "__Host-berth=secret; b=2")
	for words, wanted := range map[string]bool{"HTTP/2 200": true, "X-Forwarded-For: 11.0.2.2\r": true, "X-Forwarded-Proto: https": true, "cookie: a=1\r": true, "Cookie: b=2\r": true, "__Host-berth": false} {
		if strings.Contains(got, words) != wanted {
			t.Errorf("that %q is in this should be %t:\n%s", words, wanted, got)
		}
	}

	t.Log("an Ingress that asks for a password is not served, and no other serves its path")
	c.ApplyFlow(ingress("admin", "", map[string]string{"/headers": "server"}))
	admin := "admin-default-" + instance + "." + domain
	v.await("HTTP/2 200", admin, "/headers")
	c.Kubectl("annotate", "ingress", "admin", "nginx.ingress.kubernetes.io/auth-type=basic")
	c.AwaitKubectl("asks for with nginx.ingress.kubernetes.io/auth-type", "describe", "ingress", "admin")
	v.await("No app has this name", admin, "/headers")
	v.await("HTTP/2 403", app, "/headers")

	t.Log("visitors who stop reading hold up neither a WebSocket nor the node's link")
	for range 4 {
		v.open(app, fmt.Sprint("/bytes/", 24<<20), "", http.StatusOK)
	}
	socket, echoes := v.open(app, "/echo", "Connection: Upgrade\r\nUpgrade: websocket\r\n", http.StatusSwitchingProtocols)
	v.await("length 10485760", app, fmt.Sprint("/bytes/", 10<<20), "--output", "/dev/null", "--write-out", "length %{size_download}")
	fmt.Fprintln(socket, "echo")
	if line, err := echoes.ReadString('\n'); line != "echo\n" {
		t.Errorf("the WebSocket gives %q, %v", line, err)
	}
	if log := v.Output(kubectl("logs", "server")); !strings.Contains(log, "serving") {
		t.Errorf("the pod's log is %q", log)
	}
	pem := v.File(node.Output(node.Shell("cat /run/berth-node/client.pem")))
	v.await("no node of that name has joined", instance+"."+domain, "/api/v1/nodes/desk", "--insecure", "--cert", pem)

	t.Log("another cluster can claim neither the name nor the pod")
	otherApp := "site-default-" + otherInstance + "." + domain
	toPod := map[string]string{"/": "theirs"}
	other.ApplyFlow(forged("theirs", server.Status.PodIP), ingress("claim", app, toPod), ingress("site", "", toPod))
	other.AwaitKubectl(app+" is not a name of this cluster", "describe", "ingress", "claim")
	v.await("cannot be reached", otherApp, "/")
	v.await("HTTP/2 421", otherApp, "/", "--header", "Host: "+app)
	v.await("server hears", app, "/")
	if status := other.Kubectl("get", "ingress", "claim", "-o", "jsonpath={.status.loadBalancer.ingress}"); status != "" {
		t.Errorf("the claim has the address %s", status)
	}
	home.Berth("cluster", "revoke-owner", "did:web:other.example.org")
	v.await("No app has this name", otherApp, "/")

	t.Log("a name goes with its Ingress, and takes its connections along")
	c.ApplyFlow(ingress("www", "www-"+instance+"."+domain, map[string]string{"/": "server"}))
	v.Output(kubectl("delete", "ingress", "site"))
	v.await("No app has this name", app, "/")
	if _, err := io.ReadAll(echoes); err != nil {
		t.Errorf("the WebSocket did not end with its Ingress: %v", err)
	}

	t.Log("all of it comes back after a crash of the daemon")
	d.Kill()
	home.Serve(config(domain))
	v.await("server hears", "www-"+instance+"."+domain, "/")
	v.Output(kubectl("get", "ingress", "www"))
}
