//go:build linux

package httpapi_test

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/httpapi"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/internal/refusal"
)

// parts stands in for all that the routes depend on. It records the last call, and fails it with err.
type parts struct {
	logs   string
	called string
	err    error
	// backup is written before err is returned.
	backup string
	guest  net.Conn
}

func (p *parts) call(words ...any) error {
	p.called = strings.TrimSpace(fmt.Sprintln(words...))
	return p.err
}

func (*parts) Report(context.Context) api.Status { return api.Status{Appliance: "0123abcd"} }
func (*parts) Names() []string                   { return []string{"berth.test"} }
func (*parts) Origin(string) string              { return "https://control.test" }

func (p *parts) AdminKubeconfig(host string) (api.Kubeconfig, error) {
	return api.Kubeconfig{}, p.call("AdminKubeconfig", host)
}

func (p *parts) Apply(_ context.Context, doc config.Document) (api.ConfigResult, error) {
	return api.ConfigResult{}, p.call("Apply", doc.Config.Spares)
}

func (p *parts) Describe(context.Context) (api.Link, error) { return api.Link{}, p.call("Describe") }

func (p *parts) install(_ context.Context, version string, report programs.Progress) (string, error) {
	report("kube-apiserver", 1, 2)
	return "", p.call("install", version)
}

func (*parts) CheckRuns(_ context.Context, cluster *api.Cluster) error {
	if cluster.Name == "far" {
		return refusal.New(http.StatusConflict, "it runs elsewhere")
	}
	return nil
}

func (p *parts) Repair(_ context.Context, key client.ObjectKey) error {
	return p.call("Repair", key.Name)
}
func (p *parts) Sleep(_ context.Context, key client.ObjectKey) error {
	return p.call("Sleep", key.Name)
}
func (p *parts) VaultLog(string) string { return filepath.Join(p.logs, "vault") }

func (p *parts) LogFile(_ *api.Cluster, member kube.Member) string {
	return filepath.Join(p.logs, string(member))
}

// direct has no token of the control API, and makes any.
type direct struct{ *parts }

func (p direct) Create(_ context.Context, _ string, request api.TokenRequest) (api.Token, error) {
	return api.Token{}, p.call("CreateDirect", request.Name)
}
func (direct) List(context.Context) ([]api.Token, error) { return nil, nil }
func (direct) Revoke(context.Context, string) error      { return records.ErrNoToken }

// nodes is apart from parts, which has other methods of the same names.
type nodes struct{ *parts }

func (p nodes) Issue(_ context.Context, key client.ObjectKey, request api.NodeTokenRequest) (api.NodeToken, error) {
	return api.NodeToken{}, p.call("Token", key.Name, request.Name)
}

func (p nodes) List(c *api.Cluster) (api.ImageList, error) {
	return api.ImageList{}, p.call("Images", c.Name)
}
func (p nodes) Unload(c *api.Cluster, name string) error {
	return p.call("UnloadImage", c.Name, name)
}

func (p nodes) Load(_ context.Context, c *api.Cluster, from io.Reader, _ string) (api.Image, error) {
	archive, _ := io.ReadAll(from)
	return api.Image{}, p.call("LoadImage", c.Name, string(archive))
}

func (p *parts) Issue(_ context.Context, key client.ObjectKey, request api.KubeconfigRequest) (api.Kubeconfig, error) {
	return api.Kubeconfig{}, p.call("Issue", key.Name, time.Duration(request.TTLSeconds)*time.Second)
}

func (p *parts) Revoke(_ context.Context, c *api.Cluster, serial string) (api.Credential, error) {
	return api.Credential{}, p.call("Revoke", c.Name, serial)
}

func (p *parts) DeleteVolume(_ context.Context, c *api.Cluster, name string) error {
	return p.call("DeleteVolume", c.Name, name)
}

func (p *parts) Deny(_ context.Context, account string) error { return p.call("Deny", account) }

func (p *parts) Credentials(_ context.Context, instance string) ([]api.Credential, error) {
	return nil, p.call("Credentials", instance)
}

func (p *parts) BackUp(_ context.Context, c *api.Cluster, _ bool, to io.Writer) error {
	if p.backup != "" {
		if _, err := io.WriteString(to, p.backup); err != nil {
			return err
		}
	}
	return p.call("BackUp", c.Name)
}

func (p *parts) Restore(_ context.Context, r api.RestoreRequest, _ io.Reader) (*api.Cluster, error) {
	return new(api.Cluster), p.call("Restore", r.Name, r.Owner, r.DeleteVolumes)
}

func (p *parts) List(context.Context) (api.OrphanList, error) {
	return api.OrphanList{}, p.call("List")
}
func (p *parts) Purge(_ context.Context, instance string) error { return p.call("Purge", instance) }

func (p *parts) Recover(_ context.Context, instance, name string) (*api.Cluster, error) {
	return new(api.Cluster), p.call("Recover", instance, name)
}

func (p *parts) Vouches(_ context.Context, app string) (api.VouchList, error) {
	return api.VouchList{}, p.call("Vouches", app)
}

func (p *parts) SetVouch(_ context.Context, app, subject string, vouch bool) (api.VouchList, error) {
	return api.VouchList{}, p.call("SetVouch", app, subject, vouch)
}

func (p *parts) Offers(_ context.Context, requester string) (api.OfferList, error) {
	return api.OfferList{}, p.call("Offers", requester)
}

func (p *parts) Check(_ context.Context, app string) (api.AppCheckList, error) {
	return api.AppCheckList{}, p.call("Check", app)
}

func (p *parts) EndGuests() (int, error) { return 3, p.call("EndGuests") }

func (p *parts) GuestLog(prefix string) (string, bool) {
	return filepath.Join(p.logs, "kube-apiserver"), prefix == "ab"
}

func (p *parts) Prepare(_ context.Context, key client.ObjectKey, secrets api.ContractSecrets) (api.SSHKey, error) {
	return api.SSHKey{}, p.call("Prepare", key.Name, len(secrets.Files))
}

func (p *parts) SSHKey(_ context.Context, c *api.ComputeContract) (api.SSHKey, error) {
	return api.SSHKey{}, p.call("SSHKey", c.Name)
}

func (p *parts) dial(context.Context, *api.ComputeContract) (net.Conn, error) { return p.guest, p.err }

// gateways has every gateway open but "closed", and browsers trust the one called "public".
type gateways struct{ *parts }

func (g gateways) Tokens(key client.ObjectKey) httpapi.Tokens {
	if key.Name == "closed" {
		return nil
	}
	return tokens{g.parts, key.Name}
}

func (gateways) TrustedOrigin(key client.ObjectKey) string {
	return map[string]string{"public": "https://public.test"}[key.Name]
}

type tokens struct {
	*parts
	gateway string
}

func (t tokens) Tokens(context.Context, string) (api.TokenList, error) {
	return api.TokenList{}, t.call("Tokens", t.gateway)
}

func (t tokens) CreateToken(_ context.Context, _ string, request api.TokenRequest) (api.Token, error) {
	return api.Token{}, t.call("CreateToken", t.gateway, request.Name)
}

func (t tokens) RevokeToken(_ context.Context, _, id string) error {
	return t.call("RevokeToken", t.gateway, id)
}

const (
	web = "/namespaces/ns/clusters/web"
	far = "/namespaces/ns/clusters/far"
	vms = "/namespaces/ns/computecontracts/"
)

func newRoutes(t *testing.T, p *parts, gatewayNames ...string) http.Handler {
	p.logs = t.TempDir()
	if err := os.WriteFile(filepath.Join(p.logs, "kube-apiserver"), []byte("first\nlast\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	named := func(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Namespace: "ns", Name: name} }
	builder := controllertest.NewAPI().WithObjects(
		&api.Cluster{ObjectMeta: named("web"), Status: api.ClusterStatus{Instance: "i1"}},
		&api.Cluster{ObjectMeta: named("far")},
		&api.Cluster{ObjectMeta: named("safe"), Spec: api.ClusterSpec{Vault: true}},
		&api.ComputeContract{ObjectMeta: named("held"), Status: api.ComputeContractStatus{Phase: api.ContractHeld}},
		&api.ComputeContract{ObjectMeta: named("new"), Status: api.ComputeContractStatus{Phase: api.ContractPending}})
	for _, name := range gatewayNames {
		builder.WithObjects(&api.Gateway{ObjectMeta: named(name)})
	}
	objects := builder.Build()
	return httpapi.New(
		httpapi.ApplianceRoutes{Status: p, Access: p, Config: p, Link: p, InstallKubernetes: p.install, Versions: func() api.KubernetesVersionList {
			return api.KubernetesVersionList{Items: []api.KubernetesVersion{{Version: "1.34.10"}}}
		}},
		httpapi.ClusterRoutes{Objects: objects, Placement: p, Lifecycle: p, Logs: p, Nodes: nodes{p}, Images: nodes{p}, Volumes: p},
		httpapi.CredentialRoutes{Objects: objects, Credentials: p, Records: p},
		httpapi.BackupRoutes{Objects: objects, Backups: p, Orphans: p, Log: slog.New(slog.DiscardHandler)},
		httpapi.MarketRoutes{Objects: objects, Vouches: p, Inspector: p, Guests: p, Secrets: p, DialSSH: p.dial},
		httpapi.GatewayRoutes{Objects: objects, Gateways: gateways{p}, Direct: direct{p}, Access: p, NewConsoleLink: func(_ context.Context, origin string) (api.ConsoleLink, error) {
			return api.ConsoleLink{}, p.call("NewConsoleLink", origin)
		}})
}

func TestRoutes(t *testing.T) {
	secret := func(size int) string { return `{"files":[{"path":"/a","value":"` + strings.Repeat("x", size) + `"}]}` }
	for _, c := range []struct {
		request, body string
		gateways      []string
		err           error
		// code is 200 unless it is given. called is empty for a request that must reach no part.
		code           int
		called, answer string
	}{
		{request: "GET /status", answer: `"appliance":"0123abcd"`},
		{request: "POST /status", code: 405},
		{request: "GET /nothing", code: 404},
		{request: "PUT /config", body: "spares: 3", called: "Apply 3"},
		{request: "PUT /config", body: "sparse: 3", code: 400, answer: "unknown key"},
		{request: "PUT /config", body: strings.Repeat("#", config.MaxSize+1), code: 400},
		{request: "POST /kubeconfig", called: "AdminKubeconfig berth.test"},
		{request: "POST /kubeconfig?host=Rack.Example", called: "AdminKubeconfig rack.example"},
		{request: "POST /kubeconfig?host=a/b", code: 400, answer: "not a host name"},
		{request: "POST /link", called: "Describe"},
		{request: "PUT /kubernetes/v1.34.3", called: "install 1.34.3", answer: `"total":2}` + "\n" + `{"finished":true}`},
		{request: "PUT /kubernetes/1.34.3", err: errors.New("no mirror"), called: "install 1.34.3", answer: `{"finished":true,"error":"no mirror"}`},
		{request: "GET /kubernetes", answer: `"version":"1.34.10"`},
		{request: "PUT /kubernetes/1.34", called: "install 1.34.10"},
		{request: "PUT /kubernetes/1.99", code: 400, answer: "update Berth"},
		{request: "PUT /kubernetes/newest", code: 400},

		{request: "POST " + web + "/repair", called: "Repair web", answer: "{}"},
		{request: "POST " + web + "/sleep", called: "Sleep web"},
		{request: "GET " + web + "/logs/APIServer?tail=1", answer: "last\n"},
		{request: "GET " + web + "/logs/apiserver?tail=few", code: 400},
		{request: "GET " + web + "/logs/audit", code: 404, answer: "has written nothing yet"},
		{request: "GET " + web + "/logs/etcd", code: 404, answer: "there is no log"},
		{request: "GET " + web + "/logs/vault", code: 404, answer: "has no vault"},
		{request: "GET /namespaces/ns/clusters/safe/logs/openbao", code: 404, answer: "has written nothing yet"},
		{request: "GET " + far + "/logs/apiserver", code: 409},
		{request: "GET " + far + "/logs/vault", code: 409},
		{request: "POST " + web + "/node-tokens", body: `{"name":"desk"}`, called: "Token web desk"},
		{request: "POST " + far + "/node-tokens", body: `{}`, code: 409},
		{request: "GET " + web + "/images", called: "Images web"},
		{request: "POST " + web + "/images", body: "tar", called: "LoadImage web tar"},
		{request: "DELETE " + web + "/images?name=app", called: "UnloadImage web app"},
		{request: "DELETE " + web + "/volumes?name=pvc-1", called: "DeleteVolume web pvc-1"},
		{request: "DELETE " + far + "/volumes?name=pvc-1", code: 409},
		{request: "GET /namespaces/ns/clusters/gone/images", code: 404},

		{request: "POST " + far + "/credentials", body: `{"ttlSeconds":60}`, called: "Issue far 1m0s"},
		{request: "POST " + web + "/credentials", body: `{}`, called: "Issue web 0s"},
		{request: "POST " + web + "/credentials", body: `{"ttlSeconds":59}`, code: 400},
		{request: "POST " + web + "/credentials", body: `{"ttlSeconds":9223372036854775807}`, code: 400},
		{request: "POST " + web + "/credentials", body: `{"ttl":60}`, code: 400, answer: "unknown field"},
		{request: "POST " + web + "/credentials", body: strings.Repeat(" ", 4<<10) + "{}", code: 400, answer: "up to 4 KiB"},
		{request: "GET " + web + "/credentials", called: "Credentials i1"},
		{request: "DELETE " + web + "/credentials/00:AB:1F", called: "Revoke web ab1f"},
		{request: "DELETE " + web + "/credentials/xyz", code: 404, answer: "has no credential"},
		{request: "DELETE " + web + "/credentials/ab", err: records.ErrNoCredential, code: 404, called: "Revoke web ab"},
		{request: "PUT /denies/did:web:alice.test", called: "Deny did:web:alice.test"},
		{request: "PUT /denies/alice", code: 400},

		{request: "GET " + web + "/backup", err: refusal.New(409, "it is being deleted"), code: 409, called: "BackUp web"},
		{request: "POST /restores?name=web&owner=did:web:a.test&deleteVolumes=true", called: "Restore web did:web:a.test true"},
		{request: "POST /restores?name=Web", code: 400},
		{request: "GET /orphans", called: "List"},
		{request: "DELETE /orphans/i1", called: "Purge i1"},
		{request: "DELETE /orphans/i1", err: records.ErrNoOrphan, code: 404, called: "Purge i1"},
		{request: "POST /orphans/i1/recover", called: "Recover i1"},
		{request: "POST /orphans/i1/recover?name=Web", code: 400},

		{request: "GET /vouches?app=bidder", called: "Vouches bidder"},
		{request: "PUT /vouches?app=bidder&subject=alice", called: "SetVouch bidder alice true"},
		{request: "DELETE /vouches?app=bidder&subject=alice", called: "SetVouch bidder alice false"},
		{request: "GET /offers?requester=default/requester", called: "Offers default/requester"},
		{request: "POST /market-checks?app=bidder", called: "Check bidder"},
		{request: "DELETE /guests", called: "EndGuests", answer: `{"count":3}`},
		{request: "GET /guests/ab/log", answer: "first\nlast\n"},
		{request: "GET /guests/cd/log", code: 404},
		{request: "PUT " + vms + "next/secrets", body: secret(6 * api.MaxSecretBytes), called: "Prepare next 1"},
		{request: "PUT " + vms + "next/secrets", body: secret(8 * api.MaxSecretBytes), code: 400, answer: "up to 2 MiB"},
		{request: "POST " + vms + "held/ssh-key", called: "SSHKey held"},
		{request: "POST " + vms + "new/ssh-key", code: 400, answer: "not Held"},
		{request: "POST " + vms + "held/ssh", code: 400, answer: "needs HTTP/2"},

		{request: "GET /tokens", answer: `{"items":[]}`},
		{request: "GET /tokens?gateway=a", code: 400, answer: "there is no gateway"},
		{request: "POST /tokens", body: `{"name":"ci"}`, called: "CreateDirect ci"},
		{request: "POST /tokens", body: `{"name":"ci","localNodes":1}`, gateways: []string{"a"}, called: "CreateDirect ci"},
		{request: "GET /tokens", gateways: []string{"a"}, called: "Tokens a"},
		{request: "GET /tokens", gateways: []string{"a", "b"}, code: 400, answer: "ns/a, ns/b"},
		{request: "GET /tokens", gateways: []string{"closed"}, code: 503},
		{request: "POST /tokens?gateway=b", body: `{"name":"ci"}`, gateways: []string{"a", "b"}, called: "CreateToken b ci"},
		{request: "DELETE /tokens/t1?gateway=ns/a", gateways: []string{"a", "b"}, called: "RevokeToken a t1"},
		{request: "POST /console", gateways: []string{"a"}, called: "NewConsoleLink https://control.test"},
		{request: "POST /console", gateways: []string{"a", "public"}, called: "NewConsoleLink https://public.test"},
		{request: "POST /console?local=true", gateways: []string{"public"}, called: "NewConsoleLink https://control.test"},
	} {
		t.Run(c.request, func(t *testing.T) {
			p, answer := &parts{err: c.err}, httptest.NewRecorder()
			method, path, _ := strings.Cut(c.request, " ")
			newRoutes(t, p, c.gateways...).ServeHTTP(answer, httptest.NewRequest(method, api.RoutePrefix+path, strings.NewReader(c.body)))
			if answer.Code != cmp.Or(c.code, http.StatusOK) || p.called != c.called || !strings.Contains(answer.Body.String(), c.answer) {
				t.Errorf("got %d %.300q after the call %q, want %d with %q after %q", answer.Code, answer.Body, p.called, cmp.Or(c.code, http.StatusOK), c.answer, c.called)
			}
		})
	}
}

func TestErrorsBecomeStatuses(t *testing.T) {
	for _, c := range []struct {
		err    error
		code   int
		reason metav1.StatusReason
	}{
		{errors.New("the disk failed"), 500, metav1.StatusReasonInternalError},
		{refusal.New(400, "no"), 400, metav1.StatusReasonBadRequest},
		{refusal.New(404, "no"), 404, metav1.StatusReasonNotFound},
		{fmt.Errorf("restore: %w", refusal.New(409, "no")), 409, metav1.StatusReasonConflict},
		{refusal.New(503, "no"), 503, metav1.StatusReasonServiceUnavailable},
		{refusal.Named(404, "TokenNotFound", "no"), 404, ""},
		{fmt.Errorf("recover: %w", apierrors.NewAlreadyExists(schema.GroupResource{}, "web")), 409, metav1.StatusReasonAlreadyExists},
	} {
		answer := httptest.NewRecorder()
		httpapi.WriteError(answer, c.err)
		var got metav1.Status
		if err := json.Unmarshal(answer.Body.Bytes(), &got); err != nil {
			t.Fatal(err)
		}
		if answer.Code != c.code || int(got.Code) != c.code || got.Reason != c.reason || got.Message != c.err.Error() || got.Kind != "Status" {
			t.Errorf("%v: got %d %s, want %d with the reason %q", c.err, answer.Code, answer.Body, c.code, c.reason)
		}
	}
}

func serveHTTP2(t *testing.T, p *parts) *httptest.Server {
	server := httptest.NewUnstartedServer(newRoutes(t, p))
	server.EnableHTTP2 = true
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

func TestABackupThatFailsMidwayDoesNotLookComplete(t *testing.T) {
	for _, failure := range []error{nil, errors.New("the database went away")} {
		p := &parts{backup: strings.Repeat("x", 64<<10), err: failure}
		server := serveHTTP2(t, p)
		var body []byte
		answer, err := server.Client().Get(server.URL + api.RoutePrefix + web + "/backup")
		if err == nil {
			body, err = io.ReadAll(answer.Body)
			answer.Body.Close()
		}
		if (err == nil) != (failure == nil) || err == nil && string(body) != p.backup {
			t.Errorf("after %v the client got %d bytes and %v", failure, len(body), err)
		}
	}
}

func TestSSHIsRelayedInBothDirections(t *testing.T) {
	near, guest := net.Pipe()
	go func() {
		defer guest.Close()
		hello := make([]byte, 5)
		if _, err := io.ReadFull(guest, hello); err == nil {
			fmt.Fprintf(guest, "got %s", hello)
		}
	}()
	server := serveHTTP2(t, &parts{guest: near})
	input, feed := io.Pipe()
	defer feed.Close()
	answer, err := server.Client().Post(server.URL+api.RoutePrefix+vms+"held/ssh", "", input)
	if err != nil {
		t.Fatal(err)
	}
	defer answer.Body.Close()
	fmt.Fprint(feed, "hello")
	// The answer ends with the guest's output, although the client's input is still open.
	if output, err := io.ReadAll(answer.Body); err != nil || string(output) != "got hello" {
		t.Errorf("got %q and %v", output, err)
	}
}

func TestTheConsoleChangesOnlyTheClusterThatItShowed(t *testing.T) {
	p, cluster := new(parts), api.NewCluster("web", "")
	cluster.Namespace, cluster.UID = "ns", "shown"
	objects := controllertest.NewAPI().WithObjects(cluster).Build()
	routes := httpapi.ConsoleRoutes{Objects: objects, Status: p, Clusters: httpapi.ClusterRoutes{Lifecycle: p}}.Handler()
	for _, step := range []struct{ method, path, uid, want string }{
		{http.MethodPost, web + "/sleep", "shown", "404"},
		{http.MethodDelete, web, "earlier", "web was deleted"},
		{http.MethodPost, web + "/stop", "shown", "{}\n"},
		{http.MethodPost, web + "/start", "earlier", "web was deleted"},
		{http.MethodGet, "/clusters", "", `"running":false`},
	} {
		answer := httptest.NewRecorder()
		routes.ServeHTTP(answer, httptest.NewRequest(step.method, step.path, strings.NewReader(`{"uid": "`+step.uid+`"}`)))
		if !strings.Contains(answer.Body.String(), step.want) || p.called != "" {
			t.Errorf("%+v gives %s after the call %q", step, answer.Body, p.called)
		}
	}
}
