package api

// MarketEndpoint says how peers reach an app: at an https origin of this machine or of a dispatcher, or by iroh.
//
// +kubebuilder:validation:XValidation:rule="!(has(self.url) && has(self.dispatcher) && self.dispatcher)",message="give either url or dispatcher"
// +kubebuilder:validation:XValidation:rule="!(has(self.iroh) && self.iroh && (has(self.url) || has(self.dispatcher) && self.dispatcher || has(self.sharedPort) && self.sharedPort))",message="iroh replaces the other settings"
type MarketEndpoint struct {
	// URL is the origin that peers dial. It has a DNS name.
	// +kubebuilder:validation:MaxLength=300
	// +kubebuilder:validation:Pattern=`^https://`
	// +optional
	URL string `json:"url,omitempty"`
	// Listen is the HOST:PORT behind the URL. Empty means the URL's port on every address. Endpoints, the dispatcher and the shared port
	// may share one.
	// +optional
	Listen string `json:"listen,omitempty"`
	// CertFile holds the certificate, in PEM. It is read again when it changes.
	// +optional
	CertFile string `json:"certFile,omitempty"`
	// KeyFile holds its key.
	// +optional
	KeyFile string `json:"keyFile,omitempty"`
	// ACMEDirectory is the certificate authority to ask in place of those files. Naming one accepts its terms of service.
	// +optional
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
	// Dispatcher replaces all of those with an origin from the public Berth that links.relay names, for a machine behind NAT.
	// +optional
	Dispatcher bool `json:"dispatcher,omitempty"`

	// SharedPort replaces all of those with the origin of the appliance's shared port. One app can have it.
	// +optional
	SharedPort bool `json:"sharedPort,omitempty"`

	// Iroh replaces all of those with an iroh endpoint, which needs no name, certificate or open port.
	// +optional
	Iroh bool `json:"iroh,omitempty"`
}
