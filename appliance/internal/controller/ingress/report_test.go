package ingress

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/appliance/internal/controller"

	networking "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	clienttest "k8s.io/client-go/testing"

	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/controller/ingress/routes"
)

func TestReporterWritesTheAddressAndEachWarningOnce(t *testing.T) {
	controllertest.CrashAfterEachStep(t, func(t *testing.T, steps *controllertest.Steps) {
		synctest.Test(t, func(t *testing.T) {
			web := &networking.Ingress{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web", UID: "1"}}
			tenant, daemons := fake.NewSimpleClientset(web), new(fake.Clientset)
			daemons.AddReactor("*", "*", func(action clienttest.Action) (_ bool, object runtime.Object, err error) {
				err = steps.Do(func() (err error) {
					object, err = tenant.Invokes(action, nil)
					return err
				})
				return true, object, err
			})
			r := controller.NewReporter(daemons, slog.New(slog.DiscardHandler))
			go r.Run(t.Context())
			r.Offer(reportsOf(daemons, []routes.Outcome{{
				Ingress: web, Addresses: []networking.IngressLoadBalancerIngress{{Hostname: "web.test"}},
				Warnings: []routes.Warning{{Reason: "PathTaken", Message: "one"}, {Reason: "HostRefused", Message: "another"}},
			}}))
			synctest.Wait()
			steps.Restart()
			time.Sleep(time.Minute)

			written, err := tenant.NetworkingV1().Ingresses("default").Get(t.Context(), "web", metav1.GetOptions{})
			if err != nil || len(written.Status.LoadBalancer.Ingress) != 1 {
				t.Errorf("the Ingress is %+v (%v)", written, err)
			}
			if events, err := tenant.CoreV1().Events("default").List(t.Context(), metav1.ListOptions{}); err != nil || len(events.Items) != 2 {
				t.Errorf("the Events are %+v (%v)", events, err)
			}
		})
	})
}
