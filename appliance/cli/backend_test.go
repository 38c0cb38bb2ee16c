package cli

import (
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/internal/refusal"
)

// A server stands in for a daemon or a gateway. It answers by a request's method and the last element of its path.
type server struct {
	answers map[string]any
	mu      sync.Mutex
	// writes has each request other than a GET, with its body.
	writes []string
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	request := r.Method + " " + path.Base(r.URL.Path)
	if r.Method != http.MethodGet {
		body, _ := io.ReadAll(r.Body)
		s.mu.Lock()
		s.writes = append(s.writes, request+" "+string(body))
		s.mu.Unlock()
	}
	answer, known := s.answers[request]
	if !known {
		answer = &refusal.Error{Status: http.StatusNotImplemented, Message: "the test has no answer to " + request}
	}
	if name, ok := strings.CutPrefix(r.URL.Query().Get("fieldSelector"), "metadata.name="); ok && name != "web" {
		answer = api.ClusterList{TypeMeta: typeOf("ClusterList")}
	}
	w.Header().Set("Content-Type", "application/json")
	if refused, ok := answer.(*refusal.Error); ok {
		w.WriteHeader(refused.Status)
	}
	_ = json.NewEncoder(w).Encode(answer)
}

// A commandCase is one command line, and what must come of it.
type commandCase struct {
	line string
	// answers replace some of the server's.
	answers map[string]any
	// output is part of the output or the error. write is part of the only write, or empty if there must be none.
	output, write string
	fails         bool
}

// run runs each case against a server of its own. point makes the command line use that server, and may return flags.
func run(t *testing.T, answers func() map[string]any, point func(*testing.T, *httptest.Server) []string, cases []commandCase) {
	for _, c := range cases {
		t.Run(c.line, func(t *testing.T) {
			s := &server{answers: answers()}
			for request, answer := range c.answers {
				s.answers[request] = answer
			}
			listening := httptest.NewTLSServer(s)
			defer listening.Close()
			t.Setenv("BERTH_STATE_DIR", t.TempDir())
			var output strings.Builder
			root := rootCommand("test")
			root.SetArgs(append(strings.Fields(c.line), point(t, listening)...))
			root.SetIn(strings.NewReader(""))
			root.SetOut(&output)
			root.SetErr(&output)
			err := root.ExecuteContext(t.Context())
			if got := strings.Join(strings.Fields(fmt.Sprintln(&output, err)), " "); (err != nil) != c.fails || !strings.Contains(got, c.output) {
				t.Errorf("got %q, want %q", got, c.output)
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			if len(s.writes) != min(len(c.write), 1) || !strings.Contains(strings.Join(s.writes, ""), c.write) {
				t.Errorf("the writes are %q, want %q", s.writes, c.write)
			}
		})
	}
}

func someVolumes() []api.ClusterVolume {
	return []api.ClusterVolume{
		{Name: "pvc-1", Claim: "default/data", SizeBytes: 1 << 30, UsedBytes: 40 << 20, Node: "desk"},
		{Name: "pvc-2", Claim: "default/old", SizeBytes: 16 << 20, Kept: true},
		{Name: "pvc-3", Problem: "its record\x1b is damaged"},
	}
}

// volumeCases hold at both backends. The answers give the cluster web someVolumes.
func volumeCases(answers map[string]any, deleteCluster, deleteVolume string) []commandCase {
	cases := []commandCase{
		{line: "volume list", output: "pvc-1 web default/data 1.0 GiB 40 MiB desk In use pvc-2 web default/old 16 MiB 0 B - Kept"},
		{line: "volume list web", output: "Failing: its record is damaged"},
		{line: "volume list web -o json", output: `"cluster": "web", "name": "pvc-1"`},
		{line: "volume list db", output: "cluster db not found", fails: true},
		{line: "cluster get web", output: "volume default/data (pvc-1), 40 MiB of 1.0 GiB used, on node desk"},
		{line: "cluster get web", output: "problem volume pvc-3: its record is damaged"},
		{line: "cluster delete web", output: "Retain: default/data of cluster web, default/old of cluster web, pvc-3 of cluster web; nothing was changed", fails: true},
		{line: "cluster delete web --yes", output: "default/data of cluster web", write: deleteCluster},
		{line: "volume delete web pvc-1 --yes", output: "delete its claim", fails: true},
		{line: "volume delete web .. --yes", output: "has no volume", fails: true},
		{line: "volume delete web pvc-2", output: "nothing was changed", fails: true},
		{line: "volume delete web pvc-2 --yes", output: "volume pvc-2 is deleted", write: deleteVolume},
		{line: "volume move web data", output: "like default/data", fails: true},
		{line: "volume move web default/data --size 10", output: "at least 16Mi", fails: true},
	}
	for i := range cases {
		cases[i].answers = answers
	}
	return cases
}

func TestClusterCommandsAtADaemon(t *testing.T) {
	web := api.NewCluster("web", "")
	web.TypeMeta, web.UID, web.Status.Phase, web.Status.URL = typeOf("Cluster"), "u1", api.PhaseReady, "https://web.test"
	web.Status.Conditions = []metav1.Condition{{Type: api.ConditionReady, Reason: api.ReasonServing}}
	var node api.NodeClaim
	node.Namespace, node.Name, node.Spec.ClusterRef.Name, node.Status.VolumeCount = web.Namespace, "n1", "web", 1
	withVolume := map[string]any{"GET nodeclaims": api.NodeClaimList{TypeMeta: typeOf("NodeClaimList"), Items: []api.NodeClaim{node}}}
	storing := web.DeepCopy()
	storing.Status.Volumes, storing.Spec.Gateway = someVolumes(), api.GatewayRef{Namespace: "local--gateway", Name: "gateway"}
	market := &api.MarketNetwork{TypeMeta: typeOf("MarketNetwork")}
	market.Status.Apps = []api.NetworkAppStatus{{Kind: api.KindGateway, Namespace: "local--gateway", Name: "gateway"}}
	stored := map[string]any{
		"GET clusters": api.ClusterList{TypeMeta: typeOf("ClusterList"), Items: []api.Cluster{*storing}}, "DELETE volumes": struct{}{}, "GET local": market,
	}
	namesake := web.DeepCopy()
	namesake.UID = "u2"
	madeAgain := map[string]any{"GET web": namesake, "POST repair": struct{}{}}
	unanswered := map[string]any{"GET web": &refusal.Error{Status: http.StatusServiceUnavailable}, "POST repair": struct{}{}}
	answers := func() map[string]any {
		return map[string]any{
			"GET status": api.Status{Ready: true}, "GET nodeclaims": api.NodeClaimList{TypeMeta: typeOf("NodeClaimList")},
			"GET clusters":  api.ClusterList{TypeMeta: typeOf("ClusterList"), Items: []api.Cluster{*web}},
			"POST clusters": web, "GET web": web, "PATCH web": web, "DELETE web": web, "POST sleep": struct{}{}, "PUT did:web:a.test": struct{}{},
			"POST credentials": api.Kubeconfig{Serial: "ab", Kubeconfig: "kind: Config"}, "DELETE ab": api.Credential{Serial: "ab"},
			"GET credentials": api.CredentialList{Items: []api.Credential{{Serial: "ab", Revoked: true}}}, "DELETE t1": struct{}{},
		}
	}
	point := func(t *testing.T, s *httptest.Server) []string {
		file := filepath.Join(t.TempDir(), "admin.kubeconfig")
		text := fmt.Sprintf(`{current-context: c, contexts: [{name: c, context: {cluster: c}}], clusters: [{name: c, cluster: {server: %q, insecure-skip-tls-verify: true}}]}`, s.URL)
		if err := os.WriteFile(file, []byte("# for a test\n"+text), 0o600); err != nil {
			t.Fatal(err)
		}
		// The flag must win over the environment.
		t.Setenv("BERTH_TOKEN", "not a token")
		return []string{"--kubeconfig", file}
	}
	run(t, answers, point, volumeCases(stored, "DELETE web", "DELETE volumes"))
	run(t, answers, point, []commandCase{
		{line: "market down", answers: stored, output: "default/data of cluster web", fails: true},
		{line: "cluster stop web", answers: stored, output: "cluster web is stopping", write: `"running":false`},
		{line: "cluster list", output: "URL OWNER AGE web Ready - https://web.test -"},
		{line: "cluster get web -o yaml", output: "kind: Cluster"},
		{line: "cluster get db", output: "cluster db not found", fails: true},
		{line: "cluster create web --vault --wait", output: "cluster web is Ready at https://web.test", write: `"vault":true`},
		{line: "cluster create web --sleep-after 1ms", output: "too short", fails: true},
		{line: "cluster start web", output: "cluster web is starting", write: `{"uid":"u1"},"spec":{"running":true,"startRequests":1}`},
		{line: "cluster stop web", output: "cluster web is stopping", write: `"running":false`},
		{line: "cluster stop web", answers: withVolume, output: "nothing was changed", fails: true},
		{line: "cluster delete web --wait", answers: madeAgain, output: "cluster web is deleted", write: `"uid":"u1"`},
		{line: "cluster sleep web extra", output: "wrong number of arguments", fails: true},
		{line: "cluster revoke web", output: "wrong number of arguments", fails: true},
		{line: "cluster repair web --wait", answers: madeAgain, output: "cluster web was deleted", write: "POST repair", fails: true},
		{line: "cluster repair web --wait --timeout 1s", answers: unanswered, output: "the daemon does not answer", write: "POST repair", fails: true},
		{line: "cluster sleep web", output: "cluster web is Sleeping", write: "POST sleep"},
		{line: "cluster scale web --max-nodes 3", output: "cluster web is scaled", write: `"max":3`},
		{line: "cluster scale web", output: "give --min-nodes or --max-nodes", fails: true},
		{line: "cluster delete web --yes", answers: withVolume, output: "cluster web is being deleted", write: `"uid":"u1"`},
		{line: "cluster delete db --ignore-not-found"},
		{line: "cluster kubeconfig web --ttl 48h", output: "kind: Config", write: `{"ttlSeconds":172800}`},
		{line: "cluster vault web", output: "has no vault", fails: true},
		{line: "cluster credentials web", output: "never revoked"},
		{line: "cluster revoke web ab", output: "credential ab is revoked", write: "DELETE ab"},
		{line: "cluster revoke web ..", output: "names nothing", fails: true},
		{line: "cluster revoke-owner did:web:a.test", output: "is revoked", write: "PUT did:web:a.test"},
		{line: "cluster list --owner alice", output: "DID", fails: true},
		{line: "token revoke t1", output: "token t1 is revoked", write: "DELETE t1"},
	})
}

func TestClusterCommandsAtAGateway(t *testing.T) {
	having := func(c tenant.Cluster) map[string]any {
		c.Name = "web"
		return map[string]any{"GET " + tenant.ListClusters: tenant.Clusters{Clusters: []tenant.Cluster{c}}}
	}
	refusing := func(nsid, name string) map[string]any {
		return map[string]any{"POST " + nsid: &refusal.Error{Status: http.StatusBadRequest, Name: name, Message: "no"}}
	}
	answers := func() map[string]any {
		all := having(tenant.Cluster{Phase: "Ready", Running: true, Server: "https://web.test"})
		for _, nsid := range []string{tenant.CreateCluster, tenant.ControlPlaneUp, tenant.ControlPlaneDown, tenant.DeleteCluster, tenant.RevokeIdentity} {
			all["POST "+nsid] = struct{}{}
		}
		all["POST "+tenant.GetKubeconfig] = tenant.Kubeconfig{Serial: "ab", Kubeconfig: "kind: Config"}
		all["POST "+tenant.RevokeKubeconfig] = tenant.Revoked{Serial: "a\x1bb"}
		all["DELETE tokens"] = struct{}{}
		return all
	}
	point := func(t *testing.T, s *httptest.Server) []string {
		ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: s.Certificate().Raw})
		t.Setenv("BERTH_TOKEN", tenant.Token{URL: s.URL, Secret: "secret", CA: string(ca)}.Encode())
		return nil
	}
	withVolume := having(tenant.Cluster{Running: true, RentedVolumes: []string{"default/data"}, RentedVolumeCount: 1})
	stored := having(tenant.Cluster{Running: true, Volumes: someVolumes()})
	stored["POST "+tenant.DeleteVolume] = struct{}{}
	run(t, answers, point, volumeCases(stored, tenant.DeleteCluster, `{"cluster":"web","name":"pvc-2"}`))
	run(t, answers, point, []commandCase{
		{line: "cluster stop web", answers: stored, output: "cluster web is stopping", write: `{"name":"web"}`},
		{line: "cluster list", output: "URL AGE web Ready - https://web.test"},
		{line: "cluster get web", output: "name web phase Ready url https://web.test"},
		{line: "cluster get db", output: "cluster db not found", fails: true},
		{line: "cluster create db --delete-after 1500ms", output: "cluster db is created", write: `{"name":"db","minNodes":0,"ttlSeconds":2}`},
		{line: "cluster create web", output: "already exists", fails: true},
		{line: "cluster create db --vault", output: "does not offer --vault", fails: true},
		{line: "cluster list --owner did:web:a.test", output: "does not offer --owner", fails: true},
		{line: "cluster sleep web", output: "does not offer `berth cluster sleep`", fails: true},
		{line: "cluster", output: "Available Commands"},
		{line: "cluster start web --wait", answers: refusing(tenant.ControlPlaneUp, "ClusterInitializing"), output: "is Ready at https://web.test", write: tenant.ControlPlaneUp},
		{line: "cluster stop web", answers: withVolume, output: "nothing was changed", fails: true},
		{line: "cluster stop web --yes", answers: withVolume, output: "cluster web is stopping", write: `"deleteVolumes":true`},
		{line: "cluster stop web --yes", output: "cluster web is stopping", write: `{"name":"web"}`},
		{line: "cluster scale web --min-nodes 2", output: "cluster web is scaled", write: `"minNodes":2`},
		{line: "cluster scale web --min-nodes 2", answers: having(tenant.Cluster{}), output: "start it first", fails: true},
		{line: "cluster delete db --wait", output: "cluster db is deleted", write: tenant.DeleteCluster},
		{line: "cluster delete db --ignore-not-found", answers: refusing(tenant.DeleteCluster, "ClusterNotFound"), write: tenant.DeleteCluster},
		{line: "cluster kubeconfig web", output: "kind: Config", write: `"ttlSeconds":28800`},
		{line: "cluster kubeconfig web --ttl 48h", output: "too long for a gateway", fails: true},
		{line: "cluster kubeconfig db", output: "cluster db not found", fails: true},
		{line: "cluster revoke web ab", output: "credential a b is revoked", write: `"serial":"ab"`},
		{line: "cluster revoke-owner did:web:a.test", output: "is revoked", write: "did:web:a.test"},
		{line: "token revoke t1", output: "token t1 is revoked", write: `"id":"t1"`},
		{line: "token list --gateway main", output: "does not offer --gateway", fails: true},
	})
}
