package api

// MarketEndpoint says how an app gets its public https origin: at a URL of this machine, or from a dispatcher.
//
// +kubebuilder:validation:XValidation:rule="!(has(self.url) && has(self.dispatcher) && self.dispatcher)",message="give either url or dispatcher"
type MarketEndpoint struct {
	// URL is the origin that peers dial.
	// +kubebuilder:validation:MaxLength=300
	// +kubebuilder:validation:Pattern=`^https://`
	// +optional
	URL string `json:"url,omitempty"`
	// Listen is the address behind URL. Empty means URL's port on every address. Endpoints may share one.
	// +optional
	Listen string `json:"listen,omitempty"`
	// CertFile and KeyFile hold the certificate. They are read again when they change.
	// +optional
	CertFile string `json:"certFile,omitempty"`
	// +optional
	KeyFile string `json:"keyFile,omitempty"`
	// ACMEDirectory is the certificate authority to ask instead. Naming one accepts its terms.
	// +optional
	ACMEDirectory string `json:"acmeDirectory,omitempty"`
	// Dispatcher takes the origin from the public Berth that links.relay names, for a machine behind NAT.
	// +optional
	Dispatcher bool `json:"dispatcher,omitempty"`

	// SharedPort takes the origin of the appliance's sharedPort. One app can have it.
	// +optional
	SharedPort bool `json:"sharedPort,omitempty"`
}
