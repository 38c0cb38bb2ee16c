package view

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	apps "k8s.io/api/apps/v1"
	batch "k8s.io/api/batch/v1"
	core "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/internal/informer"
)

func parse[T any](t *testing.T, text string) *T {
	object := new(T)
	if err := yaml.UnmarshalStrict([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestPods(t *testing.T) {
	owned := func(kind, name string) string {
		return fmt.Sprintf("metadata: {namespace: ns, labels: {pod-template-hash: abc}, ownerReferences: [{kind: %s, name: %s, controller: true}]}", kind, name)
	}
	const apart = "spec: {affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: %s, labelSelector: {matchLabels: {app: a}}}]}}}, metadata: {labels: {app: %s}}"
	const required = "spec: {affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{%s}]}}}}"
	for text, want := range map[string]string{
		fmt.Sprintf(required, "matchFields: [{key: metadata.name, operator: In, values: [desk]}]"):   "particular",
		fmt.Sprintf(required, "matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]"): "",
		"spec: {nodeSelector: {node-restriction.kubernetes.io/own-machine: 'true'}}":                 "particular",
		"spec: {nodeSelector: {beta.kubernetes.io/os: linux}}":                                       "",

		owned("ReplicaSet", "web-abc"): "Deployment/ns/web movable",
		owned("ReplicaSet", "web"):     "ReplicaSet/ns/web movable",
		owned("ReplicaSet", "web") + ", spec: {containers: [{ports: [{hostPort: 80}]}]}": "ReplicaSet/ns/web",
		owned("Job", "sum"):          "Job/ns/sum",
		owned("DaemonSet", "logs"):   "DaemonSet/ns/logs resident",
		"status: {phase: Succeeded}": "finished",

		"metadata: {annotations: {kubernetes.io/config.mirror: x}}":                            "resident",
		"status: {conditions: [{type: PodScheduled, reason: Unschedulable}]}":                  "refused",
		"status: {conditions: [{type: PodScheduled, reason: SchedulingGated}]}":                "",
		"spec: {nodeSelector: {kubernetes.io/os: linux}}":                                      "",
		"spec: {nodeSelector: {disk: ssd}}":                                                    "particular",
		"spec: {containers: [{resources: {requests: {example.org/gpu: 1}}}]}":                  "particular",
		"spec: {volumes: [{persistentVolumeClaim: {claimName: bound}}]}":                       "particular anchored",
		"spec: {containers: [{resources: {requests: {cpu: 250m, memory: 1e30}}}]}":             "{250 1073741824 0}",
		"spec: {initContainers: [{resources: {requests: {cpu: 2}}}], containers: [{name: a}]}": "{2000 0 0}",
		fmt.Sprintf(apart, "kubernetes.io/hostname", "a"):                                      "/app=a",
		fmt.Sprintf(apart, "kubernetes.io/hostname", "b"):                                      "",
		fmt.Sprintf(apart, "topology.kubernetes.io/zone", "a"):                                 "",
	} {
		reduced, ok := reducePod(parse[core.Pod](t, "{"+text+"}"))
		p := reduced.with(map[string]Request{"/bound": {Volume: "a"}})
		got := p.Workload + p.Spread + strings.TrimPrefix(fmt.Sprint(p.Size), "{0 0 0}")
		for i, holds := range []bool{!ok, p.Movable, p.Resident, p.Refused, p.Particular, p.Anchored} {
			if holds {
				got += " " + strings.Fields("finished movable resident refused particular anchored")[i]
			}
		}
		if got = strings.TrimSpace(got); got != want {
			t.Errorf("%s is %q, want %q", text, got, want)
		}
	}
}

func TestWorkloads(t *testing.T) {
	for text, want := range map[string]int{
		"{}": 1, "{spec: {completions: 5, parallelism: 4}, status: {succeeded: 2}}": 3, "{spec: {parallelism: 4}}": 4,
		"{spec: {completions: 100}}": 1, "{spec: {completions: 100, parallelism: 3}}": 3, "{spec: {completions: 5, parallelism: 0}}": 0,
		"{spec: {suspend: true}}": 0, "{status: {conditions: [{type: Failed, status: 'True'}]}}": 0,
	} {
		if got, _ := reduceJob(parse[batch.Job](t, text)); got.Pods != want {
			t.Errorf("the Job %s wants %d pods, not %d", text, want, got.Pods)
		}
	}
	got, _ := reduceDeployment(parse[apps.Deployment](t, "spec: {replicas: 3, template: {spec: {containers: [{resources: {requests: {cpu: 1}, limits: {cpu: 2, memory: 1Gi}}}]}}}"))
	if got.Pods != 3 || fmt.Sprint(got.Size) != "{1000 1024 0}" {
		t.Errorf("the Deployment wants %+v", got)
	}
}

func TestPinnedWorkloads(t *testing.T) {
	requests := map[string]Request{}
	for name, volume := range map[string]string{"shared": "a", "data-db-0": "b", "log-db-0": "c", "data-db-1": "", "data-db-2": "d", "data-db-7": "e"} {
		requests["/"+name] = Request{ObjectReference: core.ObjectReference{Name: name}, Volume: volume}
	}
	const templates = "volumeClaimTemplates: [{metadata: {name: data}}, {metadata: {name: log}}]"
	for spec, want := range map[string]string{
		"template: {}":                       "0 false",
		"template: {spec: {nodeName: desk}}": "0 true",
		"template: {spec: {volumes: [{persistentVolumeClaim: {claimName: shared}}]}}": "3 false",
		templates:                            "2 false",
		templates + ", ordinals: {start: 6}": "1 false",
	} {
		reduced, _ := reduceStatefulSet(parse[apps.StatefulSet](t, "{metadata: {name: db}, spec: {replicas: 3, "+spec+"}}"))
		if w := reduced.with(requests); fmt.Sprint(w.Anchored, w.Particular) != want {
			t.Errorf("%s gives %+v, want %s", spec, w, want)
		}
	}
}

// tried holds once a list has arrived or failed.
func tried[T any](m *informer.Cache[T]) cache.InformerSynced {
	return func() bool {
		var err error
		m.List(&err)
		return !errors.Is(err, informer.ErrNotSynced)
	}
}

func TestListThatFailsGivesNoView(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch query := r.URL.Query(); {
		case strings.HasSuffix(r.URL.Path, "/jobs"), query.Has("sendInitialEvents"):
			http.Error(w, "the store is away", http.StatusInternalServerError)
		case query.Has("watch"):
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		default:
			fmt.Fprint(w, `{"metadata": {"resourceVersion": "1"}}`)
		}
	}))
	t.Cleanup(server.Close)
	w := Watch(t.Context(), kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL, QPS: -1}), func() {})
	if !cache.WaitForCacheSync(t.Context().Done(), tried(w.nodes), tried(w.pods), tried(w.deployments), tried(w.statefulSets),
		tried(w.daemonSets), tried(w.volumes), tried(w.requests), tried(w.jobs)) {
		t.Fatal("the other lists were not read")
	}
	if v, err := w.View(); v != nil || !strings.Contains(fmt.Sprint(err), "the store is away") {
		t.Errorf("without the Jobs there is the view %+v, and the error %v", v, err)
	}
}
